"""A pooling engine's sizes: model.json, with its gaps filled by the platform and the model."""

from typing import NamedTuple

from npu_runtime.errors import ConfigError
from npu_runtime.platforms.traits import Traits
from npu_runtime.pooling.architecture import PoolingArchitecture

_USUAL_TEXTS = 256


class PoolingLimits(NamedTuple):
    max_model_len: int
    max_num_seqs: int
    # A longer text has a step to itself.
    max_num_batched_tokens: int
    # The token counts at which a step is captured in pieces, ascending.
    piecewise_sizes: list[int]

    @property
    def largest_step(self) -> int:
        return max(self.max_num_batched_tokens, self.max_model_len)


def resolve_limits(architecture: PoolingArchitecture, traits: Traits) -> PoolingLimits:
    config = traits.config
    longest = min(architecture.max_context, traits.max_context)
    if config.max_model_len and config.max_model_len > longest:
        raise ConfigError(
            f"model.json: 'max_model_len' cannot be {config.max_model_len}: "
            f"the largest valid value for this model and platform is {longest}"
        )
    tokens = config.max_num_batched_tokens or traits.default_pooling_tokens
    return PoolingLimits(
        max_model_len=config.max_model_len or min(architecture.recipe.usual_length or longest, longest),
        max_num_seqs=min(config.max_num_seqs or _USUAL_TEXTS, tokens),
        max_num_batched_tokens=tokens,
        piecewise_sizes=[] if traits.captures_whole_texts else traits.plan_piecewise_sizes(tokens, 0),
    )
