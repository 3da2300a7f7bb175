"""The sizes that the engine runs with: model.json, with its gaps filled by the platform and the model."""

from dataclasses import dataclass

from npu_runtime.config import Drafting, EngineConfig, KnownHead, SpeculativeConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.delta_net import DeltaNetSpec
from npu_runtime.layers.latent_attention import LatentAttentionSpec
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.platforms.traits import Traits

_USUAL_DEPTH = 11
_USUAL_RECURRENT_DEPTH = 3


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
    head_depth: int = 0  # the deepest step in which a draft head makes drafts
    head_guesses: bool = False  # whether the head makes its first draft at the end of the step before
    max_loras: int = 0  # the slots for LoRA adapters
    has_mrope: bool = False  # whether images shift the positions for RoPE
    drafting: Drafting = Drafting.FROM_STATES
    anchor_drafts: bool = False  # whether the first row of a head's block makes a draft too

    @property
    def max_positions(self) -> int:
        """Drafts may reach past the longest sequence."""
        return self.max_model_len + self.max_depth

    @property
    def has_draft_head(self) -> bool:
        return self.head_depth > 0

    def head_drafts(self, depth: int) -> range:
        """The places, among a sequence's drafts, of those that the head makes inside a step of this depth."""
        return range(int(self.head_guesses), depth if depth <= self.head_depth else 0)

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
    max_depth = _resolve_depth(speculation, min(traits.max_depth, tokens - 1), spec)
    return Limits(
        max_model_len=config.max_model_len or longest,
        max_num_seqs=config.max_num_seqs or min(traits.default_max_num_seqs, tokens),
        max_num_batched_tokens=tokens,
        max_logprobs=spec.vocab_size
        if config.max_logprobs == -1
        else min(config.max_logprobs, spec.vocab_size),
        block_size=traits.block_size,
        vocab_size=spec.vocab_size,
        max_depth=max_depth,
        max_verified_tokens=min(tokens, useful),
        head_depth=min(max_depth, speculation.most_head_drafts) if speculation else 0,
        head_guesses=bool(speculation and _head_guesses(speculation, spec)),
        max_loras=config.lora_slots,
        drafting=speculation.drafting if speculation else Drafting.FROM_STATES,
        anchor_drafts=isinstance(speculation, KnownHead) and speculation.anchor_drafts,
    )


def _resolve_depth(settings: SpeculativeConfig | None, deepest: int, spec: DecoderSpec) -> int:
    if settings is None:
        return 0
    # Each further draft costs a recurrent model one more copy of its state.
    is_recurrent = spec.find(DeltaNetSpec) is not None
    usual = _USUAL_RECURRENT_DEPTH if is_recurrent else max(_USUAL_DEPTH, settings.most_head_drafts)
    if settings.has_head and not (settings.lookup and settings.adaptive_depth):
        usual = min(usual, settings.most_head_drafts)
    depth = settings.num_speculative_tokens or max(min(usual, deepest), 1)
    if depth > deepest:
        raise ConfigError(
            f"model.json: 'num_speculative_tokens' cannot be {depth}: the largest valid value for this "
            f"model, platform and 'max_num_batched_tokens' is {deepest}"
        )
    return depth


def _head_guesses(settings: SpeculativeConfig, spec: DecoderSpec) -> bool:
    """To choose between a head and a lookup, the host needs the head's first draft before the step."""
    mixer = spec.mtp.layer.mixer if spec.mtp and not settings.model else None
    # Positions that the first draft chooses for the later ones do not outlast a step.
    lends_positions = isinstance(mixer, LatentAttentionSpec) and mixer.indexer and mixer.indexer.lent
    # Any other head would have to run again, on the sampled token.
    can_guess = settings.drafting is Drafting.FROM_STATES and not lends_positions
    return bool(settings.has_head and settings.lookup and can_guess)
