"""Fits a vision tower beside the KV cache and loads it, or leaves it out."""

import logging

from npu_runtime.cache_spec import CacheLayout
from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.checkpoint.tower_choice import ChosenTower, NoTower, choose_tower, leave_out
from npu_runtime.config import EngineConfig
from npu_runtime.distributed import peers
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Weights
from npu_runtime.platforms.traits import StepMemory, TowerShape
from npu_runtime.runner.cache_sizing import CacheSizer
from npu_runtime.runner.runner import LoadedModel
from npu_runtime.runner.tower_runner import TowerRunner
from npu_runtime.runner.tower_sizing import TowerSizes

logger = logging.getLogger(__name__)


class TowerStart:
    """With several ranks, all of them make each call at the same time, and come to the same result."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._choice = choose_tower(config, checkpoint.architecture, checkpoint.tensors)
        self._agree()

    @property
    def absence(self) -> str:
        return self._choice.cause if isinstance(self._choice, NoTower) else ""

    @property
    def shape(self) -> TowerShape | None:
        return shape_of(self._choice, self._config)

    def sizes(self, model: LoadedModel, sizer: CacheSizer) -> TowerSizes | None:
        if isinstance(self._choice, NoTower):
            return None
        return TowerSizes(self._choice, model.platform.traits, sizer.limits)

    def load_if_it_fits(
        self, model: LoadedModel, sizer: CacheSizer, needed: CacheLayout, with_tower: CacheLayout
    ) -> TowerRunner | None:
        """An optional tower does not fit if the longest request is shorter beside it."""
        sizes = self.sizes(model, sizer)
        if sizes is None:
            return None
        longest = sizer.longest_request(with_tower)
        is_in_the_way = longest < sizer.longest_request(needed)
        if sizes.tower.is_optional and self._config.num_gpu_blocks_override:
            # Such a cache has no budget, and there was no profile run.
            budget = model.platform.cache_budget(sizes.beside(StepMemory(0)))
            is_in_the_way = self._is_true_on_any_rank(budget < sizer.bytes_of(needed))
        if not is_in_the_way:
            return self._load(model, sizes)
        logger.warning("the vision tower is left out, since %s", advice(self._config, longest))
        self._choice = NoTower("its vision tower did not fit beside the KV cache")
        return None

    def _load(self, model: LoadedModel, sizes: TowerSizes) -> TowerRunner | None:
        kind, spec, images, is_optional = sizes.tower
        platform = model.platform
        tensors = self._checkpoint.tensors
        tower = None
        try:
            with tensors.loading(0, shows_progress=False):
                weights = Weights.of(tensors, platform.ops, model.decoder.groups, platform.traits)
                tower = kind(weights, spec, images)
        except ConfigError as error:
            self._choice = leave_out(error, is_optional)
        self._agree()
        if tower is None or self.absence:
            return None
        return TowerRunner(platform, tower, sizes, model.decoder.constants.cos_sin)

    def _agree(self) -> None:
        """Another host may have other files."""
        if self._is_true_on_any_rank(bool(self.absence)) and isinstance(self._choice, ChosenTower):
            self._choice = leave_out(ConfigError("another rank lacks its files"), self._choice.is_optional)

    def _is_true_on_any_rank(self, own: bool) -> bool:
        return bool(peers.largest([own])[0]) if self._config.world_size > 1 else own


def shape_of(choice: ChosenTower | NoTower, config: EngineConfig) -> TowerShape | None:
    if isinstance(choice, NoTower):
        return None
    spec = choice.spec
    return TowerShape(spec.heads // spec.ranks_sharing(config.tensor_parallel_size), spec.head_size)


def advice(config: EngineConfig, longest_beside: int) -> str:
    if config.num_gpu_blocks_override:
        return "'num_gpu_blocks_override' leaves no memory for it"
    shorter = f"set 'max_model_len' to at most {longest_beside}, or " if longest_beside > 1 else ""
    return (
        f"it would shorten 'max_model_len'. For images, {shorter}raise 'gpu_memory_utilization', or lower "
        "'max_pixels' in 'mm_processor_kwargs'"
    )
