"""Builds one rank's layers from the settings: on its device at start-up, and without memory for `plan`."""

from collections.abc import Callable
from dataclasses import replace

from npu_runtime.cache_spec import CacheSpec
from npu_runtime.distributed.groups import form_groups
from npu_runtime.errors import ConfigError
from npu_runtime.layers.projection import LoraTargets
from npu_runtime.layers.weights import TensorSource, Weights
from npu_runtime.models.decoder import Decoder
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.moe.dispatch import plan_dispatch
from npu_runtime.moe.load import ExpertLoad
from npu_runtime.moe.strategies import Dispatcher
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.operators import Operators
from npu_runtime.platforms.platform import Mc2
from npu_runtime.platforms.traits import Traits
from npu_runtime.runner.limits import resolve_limits
from npu_runtime.speculation.head_files import HeadFiles
from npu_runtime.speculation.heads import Target
from npu_runtime.speculation.loading import load_head_proposer, load_separate_head
from npu_runtime.speculation.proposer import HeadProposer


class Blueprint:
    def __init__(self, spec: DecoderSpec, traits: Traits) -> None:
        traits.check_cache_dtype()
        _check_lora_dtype(traits)
        self._spec = spec.as_served(traits.config)
        self._traits = traits
        limits = resolve_limits(traits.config, self._spec, traits)
        self.limits = limits
        self.dispatch = plan_dispatch(
            traits.config,
            traits.dispatch,
            limits.max_num_seqs,
            1 + limits.max_depth,
            limits.max_verified_tokens,
        )

    def build(
        self,
        ops: Operators,
        tensors: TensorSource,
        head: HeadFiles | None,
        form_group: Callable[[list[list[int]]], Group],
        expert_load: ExpertLoad,
        mc2: Mc2 | None = None,
    ) -> tuple[Decoder, HeadProposer | None]:
        config = self._traits.config
        groups = form_groups(config, form_group, self._traits.separates_all_to_all)
        weights = Weights.of(tensors, ops, groups, self._traits)
        dispatcher = Dispatcher(self.dispatch, ops, groups, mc2, expert_load)
        target = Target(self._spec, self.limits.max_positions, dispatcher)
        separate_head = load_separate_head(weights, target, self._traits, head)
        # A draft head gets no adapters. Its drafts are checked by the model, which has them.
        lora = LoraTargets(config.lora_slots, config.max_lora_rank) if config.enable_lora else None
        model = Decoder(replace(weights, lora=lora), self._spec, self.limits.max_positions, dispatcher)
        return model, load_head_proposer(config.speculative_config, weights, model, separate_head)


def _check_lora_dtype(traits: Traits) -> None:
    asked = traits.config.lora_dtype
    own = str(traits.dtype).removeprefix("torch.")
    if asked not in ("auto", own):
        raise ConfigError(
            f"model.json: 'lora_dtype' cannot be {asked}: adapters have the model's type, {own}"
        )


def cache_spec_of(model: Decoder, head: HeadProposer | None) -> CacheSpec:
    return CacheSpec(tuple(mixer.cache_spec for mixer in model.mixers), head.cache_spec if head else None)
