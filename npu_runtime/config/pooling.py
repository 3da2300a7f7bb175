"""`pooler_config`: how a text's hidden states become its vector or score. See docs/embeddings.md."""

from typing import Any, Literal, get_args

from pydantic import PositiveInt, field_validator, model_validator

from npu_runtime.errors import ConfigError
from npu_runtime.validation import Settings, choose_from, with_own_names

PoolingType = Literal["CLS", "MEAN", "LAST"]

_OTHER_NAMES = {
    "seq_pooling_type": "pooling_type",
    "normalize": "use_activation",
    "activation": "use_activation",
}
# vLLM's keys for features that are not served. They pass if they ask for nothing.
_UNSUPPORTED_KEYS = (
    "enable_chunked_processing",
    "logit_mean",
    "logit_sigma",
    "max_embed_len",
    "returned_token_ids",
    "step_tag_id",
    "tok_pooling_type",
)


class PoolerConfig(Settings):
    """A key that is left out comes from the checkpoint."""

    subject = "model.json, in 'pooler_config'"
    error = ConfigError

    pooling_type: PoolingType | None = None
    use_activation: bool | None = None
    dimensions: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _translate_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in _UNSUPPORTED_KEYS:
            if str(given.get(key)).strip().lower() not in ("none", "false"):
                raise ConfigError(f"{cls.subject}: {key!r} is not supported")
        keys = {
            key: value for key, value in given.items() if key not in _UNSUPPORTED_KEYS and value is not None
        }
        return with_own_names(keys, _OTHER_NAMES, cls.subject, cls.error)

    @field_validator("pooling_type", mode="before")
    @classmethod
    def _spell_type(cls, given: Any) -> str:
        spelling = str(given).strip().upper()
        if spelling not in get_args(PoolingType):
            raise ValueError(choose_from(spelling, get_args(PoolingType)))
        return spelling
