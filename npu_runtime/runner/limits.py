"""The sizes that the engine runs with: model.json, with its gaps filled by the platform and the model."""

from dataclasses import dataclass

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.mixer import CacheSize
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.platforms.traits import Traits


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logprobs: int
    block_size: int
    vocab_size: int

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    @property
    def padding_blocks(self) -> int:
        """The first blocks of the cache, which give each padding row a slot of its own."""
        return self.blocks_for(self.max_num_seqs)

    def cache_size(self, blocks: int) -> CacheSize:
        """With a slot of recurrent state for each seat, and one for the padding rows."""
        return CacheSize(blocks, self.block_size, self.max_num_seqs + 1)


def resolve_limits(config: EngineConfig, spec: DecoderSpec, traits: Traits) -> Limits:
    longest = min(spec.max_context, traits.max_context)
    if config.max_model_len and config.max_model_len > longest:
        raise ConfigError(
            f"model.json: 'max_model_len' cannot be {config.max_model_len}: "
            f"the largest valid value for this model and platform is {longest}"
        )
    tokens = config.max_num_batched_tokens or max(
        traits.default_max_num_batched_tokens, config.max_num_seqs or 1
    )
    return Limits(
        max_model_len=config.max_model_len or longest,
        max_num_seqs=config.max_num_seqs or min(traits.default_max_num_seqs, tokens),
        max_num_batched_tokens=tokens,
        max_logprobs=spec.vocab_size
        if config.max_logprobs == -1
        else min(config.max_logprobs, spec.vocab_size),
        block_size=traits.block_size,
        vocab_size=spec.vocab_size,
    )
