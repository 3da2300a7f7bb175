"""The sizes that the engine runs with: model.json, with its gaps filled by the platform and the model."""

from dataclasses import dataclass

from npu_runtime.config import EngineConfig, SpeculativeConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.delta_net import DeltaNetSpec
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.platforms.traits import USUAL_HEAD_DEPTH, Traits

_USUAL_DEPTH = 11


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logprobs: int
    block_size: int
    vocab_size: int
    max_depth: int = 0  # the most drafts for one sequence in a step
    max_verified_tokens: int = 0  # the most tokens in a step with drafts
    has_draft_head: bool = False
    max_loras: int = 0  # the slots for LoRA adapters
    has_mrope: bool = False  # whether images shift the positions for RoPE

    @property
    def max_positions(self) -> int:
        """Drafts may reach past the longest sequence."""
        return self.max_model_len + self.max_depth

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    @property
    def padding_blocks(self) -> int:
        """The first blocks of the cache, which give each padding row a slot of its own."""
        return self.blocks_for(self.max_num_seqs * (1 + self.max_depth))


def resolve_limits(config: EngineConfig, spec: DecoderSpec, traits: Traits) -> Limits:
    longest = min(spec.max_context, traits.max_context)
    if config.max_model_len and config.max_model_len > longest:
        setting = ", with 'disable_sliding_window' set" if config.disable_sliding_window else ""
        raise ConfigError(
            f"model.json: 'max_model_len' cannot be {config.max_model_len}: "
            f"the largest valid value for this model and platform is {longest}{setting}"
        )
    tokens = config.max_num_batched_tokens or max(
        traits.default_max_num_batched_tokens, config.max_num_seqs or 1
    )
    speculation = config.speculative_config
    useful = traits.most_useful_verified_tokens if speculation and speculation.adaptive_depth else tokens
    return Limits(
        max_model_len=config.max_model_len or longest,
        max_num_seqs=config.max_num_seqs or min(traits.default_max_num_seqs, tokens),
        max_num_batched_tokens=tokens,
        max_logprobs=spec.vocab_size
        if config.max_logprobs == -1
        else min(config.max_logprobs, spec.vocab_size),
        block_size=traits.block_size,
        vocab_size=spec.vocab_size,
        max_depth=_resolve_depth(speculation, min(traits.max_depth, tokens - 1), spec),
        max_verified_tokens=min(tokens, useful),
        has_draft_head=bool(speculation and speculation.has_head),
        max_loras=config.lora_slots,
    )


def _resolve_depth(settings: SpeculativeConfig | None, deepest: int, spec: DecoderSpec) -> int:
    if settings is None:
        return 0
    # Each further draft costs a head one more pass, and a recurrent model one more copy of its state.
    usual = USUAL_HEAD_DEPTH if settings.has_head or spec.find(DeltaNetSpec) is not None else _USUAL_DEPTH
    depth = settings.num_speculative_tokens or max(min(usual, deepest), 1)
    if depth > deepest:
        raise ConfigError(
            f"model.json: 'num_speculative_tokens' cannot be {depth}: the largest valid value for this "
            f"model, platform and 'max_num_batched_tokens' is {deepest}"
        )
    return depth
