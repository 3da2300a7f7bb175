"""The config.json of a head that `triton-npu train-mtp` writes. docs/speculation.md describes the format."""

from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from npu_runtime.errors import ConfigError
from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.models.spec import DecoderSpec, LayerSpec, MtpNames
from npu_runtime.validation import Settings, quote, read_json_object

FORMAT = "triton-npu-mtp"
NAMES = MtpNames("embedding_norm", "hidden_norm", "fc", "layer", "norm")


class HeadConfig(Settings):
    subject = "the draft head's config.json"
    error = ConfigError

    format: Literal["triton-npu-mtp"]
    version: Literal[1, 2]
    trained_for: str
    vocab_size: PositiveInt
    draft_vocab_size: PositiveInt
    hidden_size: PositiveInt
    inner_size: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    head_size: PositiveInt
    rope_theta: PositiveFloat
    epsilon: PositiveFloat
    # From version 2 on: the layers of the model whose inputs the head reads, beside the final state.
    taps: tuple[NonNegativeInt, ...] = ()

    @model_validator(mode="after")
    def _check_taps(self) -> "HeadConfig":
        if bool(self.taps) != (self.version > 1):
            raise ValueError("a head of version 2 has 'taps', and one of version 1 has none")
        return self

    @classmethod
    def read(cls, folder: Path) -> "HeadConfig":
        keys = read_json_object(folder / "config.json")
        if keys.get("format") != FORMAT:
            raise ConfigError(
                f"{folder} is not a head from `triton-npu train-mtp`. For a head inside the model's own "
                "checkpoint, leave 'model' out of 'speculative_config'"
            )
        if keys.get("version") not in (1, 2):
            raise ConfigError(
                f"the head in {folder} has format version {quote(keys.get('version'))}; upgrade triton-npu"
            )
        return cls.model_validate(keys)

    def spec(self, max_context: int) -> DecoderSpec:
        """Describes the head as a model of one layer."""
        attention = AttentionSpec(self.heads, self.kv_heads, self.head_size, self.head_size**-0.5)
        return DecoderSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            layers=(LayerSpec(attention, MlpSpec(self.inner_size)),),
            epsilon=self.epsilon,
            tied_head=False,
            max_context=max_context,
            rope=self.rope,
            rotary_size=self.head_size,
        )

    @property
    def rope(self) -> dict[str, object]:
        return {"rope_type": "default", "rope_theta": self.rope_theta}
