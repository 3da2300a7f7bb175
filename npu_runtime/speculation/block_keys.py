"""Reads the config.json of a DFlash or DSpark head: that of z-lab, SpecForge, `speculators` or DeepSpec."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from npu_runtime.errors import ConfigError
from npu_runtime.speculation.head_keys import HeadKeys, nested_keys
from npu_runtime.speculation.head_kinds import method_of
from npu_runtime.validation import quote, read_json_object

# The keys of `dflash_config` that change no draft.
_IDLE_KEYS = re.compile(r".*confidence_head.*|attention_mode|num_target_layers|num_anchors|loss_.*")


class BlockKeys(HeadKeys):
    # Whatever the type, the layers are Qwen3's.
    model_type: Literal["qwen3", "llama"]
    num_hidden_layers: PositiveInt
    block_size: int = Field(ge=2)
    mask_token_id: NonNegativeInt
    # Whether each row drafts the token after its position, and not the one at it.
    sample_from_anchor: bool = False
    # The first two decide for all layers. Otherwise only the sliding ones are causal.
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool = False
    use_swa: bool = False  # makes all layers slide, unless `layer_types` names some
    swa_window_size: PositiveInt | None = None
    sliding_window: PositiveInt | None = None
    markov_rank: NonNegativeInt = 0
    markov_head_type: Literal["vanilla", "gated"] = "vanilla"
    projector_type: Literal["dspark"] | None = None
    use_aux_hidden_state: bool = True
    is_neox_style: bool = True

    @classmethod
    def read(cls, folder: Path) -> "BlockKeys":
        keys = read_json_object(folder / "config.json")
        own = nested_keys(keys, "dflash_config")
        unknown = [name for name in own if name not in cls.model_fields and not _IDLE_KEYS.fullmatch(name)]
        if in_use := [name for name in unknown if own[name]]:
            raise ConfigError(f"{cls.subject} has {quote(in_use)} in 'dflash_config', which is not supported")
        defaults = _dspark_defaults(keys) if method_of(folder) == "dspark" else {}
        read = cls.model_validate(defaults | nested_keys(keys, "transformer_layer_config") | keys | own)
        for name in ("use_aux_hidden_state", "is_neox_style"):
            if not getattr(read, name):
                raise ConfigError(f"{cls.subject} has {name!r}: false, which is not supported")
        return read

    @property
    def drafts(self) -> int:
        return self.block_size - (not self.sample_from_anchor)

    def block_taps(self, num_layers: int) -> tuple[int, ...]:
        """By default, the outputs of as many layers as the head has, from the second to the third last."""
        gaps = self.num_hidden_layers - 1
        spread = [round(1 + index * (num_layers - 4) / gaps) for index in range(gaps + 1) if gaps]
        return self.taps(num_layers, default=[layer + 1 for layer in spread or [num_layers // 2]])

    def is_causal_layer(self, is_named_sliding: bool) -> bool:
        for_all = self.causal if self.is_causal is None else self.is_causal
        return is_named_sliding and not self.sliding_window_non_causal if for_all is None else for_all


def _dspark_defaults(keys: dict[str, Any]) -> dict[str, Any]:
    match keys:
        case {"block_size": int(size), "speculators_config": {"proposal_methods": [dict(proposal), *_]}}:
            # Early heads of `speculators` lack the key, and show it only by their number of drafts.
            return {"sample_from_anchor": proposal.get("speculative_tokens") != size - 1}
    return {"sample_from_anchor": True}
