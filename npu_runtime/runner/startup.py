"""Starts one rank: loads the model, sizes and allocates the cache, and captures the graphs."""

import logging

from torch import Tensor

from npu_runtime.cache_spec import CacheLayout
from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.config import EngineConfig
from npu_runtime.distributed import peers
from npu_runtime.errors import ConfigError
from npu_runtime.moe.load import ExpertLoad
from npu_runtime.platforms.platform import Platform
from npu_runtime.platforms.traits import ModelShape
from npu_runtime.runner.batch import Batch
from npu_runtime.runner.blueprint import Blueprint, cache_spec_of
from npu_runtime.runner.buffers import StepShape
from npu_runtime.runner.cache_sizing import CacheSizer
from npu_runtime.runner.caches import Caches, measure_bytes
from npu_runtime.runner.graph_plan import GraphShape, plan_graph_shapes, plan_piecewise_sizes
from npu_runtime.runner.limits import Limits
from npu_runtime.runner.operator_trial import create_checked_platform
from npu_runtime.runner.piecewise import PiecewiseModel
from npu_runtime.runner.profile import measure_cache_budget
from npu_runtime.runner.runner import Graph, LoadedModel, Runner
from npu_runtime.speculation.head_files import find_head
from npu_runtime.step import Purpose, Step

logger = logging.getLogger(__name__)


def start_runner(config: EngineConfig, checkpoint: Checkpoint) -> Runner:
    """With several ranks, all of them call this at the same time."""
    shape = checkpoint.architecture.shape(config)
    platform = create_checked_platform(config, shape, checkpoint)
    blueprint = Blueprint(checkpoint.architecture.spec, platform.traits)
    try:
        with platform.activate():
            model = _load_model(config, checkpoint, shape, platform, blueprint)
            runner = _allocate_cache(config, model, blueprint.limits)
            _capture_graphs(config, runner)
    except RuntimeError as cause:
        raise ConfigError(
            f"the model failed to start on {platform.describe()}: {cause}\n"
            "Unless memory ran out, `triton-npu selftest` finds the operator or the graph at fault"
        ) from cause
    return runner


def _load_model(
    config: EngineConfig, checkpoint: Checkpoint, shape: ModelShape, platform: Platform, blueprint: Blueprint
) -> LoadedModel:
    dispatch = blueprint.dispatch
    counted_experts = shape.routing.experts if shape.routing and not config.disable_log_stats else 0
    expert_load = ExpertLoad(platform.ops, counted_experts)
    head_files = find_head(config.head_name, config.download_dir) if config.head_name else None
    _wait_for_peers(config)
    mc2 = platform.open_mc2(dispatch.capacity // config.tensor_parallel_size) if dispatch.uses_mc2 else None
    decoder, head = blueprint.build(
        platform.ops, checkpoint.tensors, head_files, platform.form_group, expert_load, mc2
    )
    _wait_for_peers(config)
    in_lockstep = config.data_parallel_size > 1 and shape.routing is not None
    return LoadedModel(platform, decoder, head, dispatch, expert_load, in_lockstep)


def _allocate_cache(config: EngineConfig, model: LoadedModel, limits: Limits) -> Runner:
    platform = model.platform
    spec = cache_spec_of(model.decoder, model.head)
    sizes = measure_bytes(platform.ops, spec, limits.block_size)
    sizer = CacheSizer(config, limits, spec, sizes, platform.traits.cache_sharing)
    layout = _choose_layout(config, model, sizer)
    is_too_small = config.max_model_len and sizer.longest_request(layout) < config.max_model_len
    has_pieces = bool(plan_piecewise_sizes(platform.traits, limits, model.dispatch))
    if is_too_small and has_pieces and config.compilation_config.wants_whole_graphs:
        platform.traits.captures_pieces = False
        layout = _choose_layout(config, model, sizer)
        if sizer.longest_request(layout) == config.max_model_len:
            logger.warning("prefills run eagerly, since 'max_model_len' leaves no memory for their graphs")
    return Runner(model, sizer.fit_limits(layout), Caches(platform, spec, layout))


def _choose_layout(config: EngineConfig, model: LoadedModel, sizer: CacheSizer) -> CacheLayout:
    budget = 0 if config.num_gpu_blocks_override else measure_cache_budget(model, sizer)
    if config.world_size > 1:
        # Every rank must come to the same layout, so the smallest budget counts.
        budget = -peers.largest([-budget])[0]
    return sizer.layout_for(budget)


def _capture_graphs(config: EngineConfig, runner: Runner) -> None:
    shapes = plan_graph_shapes(runner.platform.traits, runner.limits, runner.dispatch)
    _wait_for_peers(config)
    # Largest first, so that the smaller graphs fit into the memory that it leaves in the shared pool.
    by_tokens = sorted(shapes, key=lambda shape: shape.tokens, reverse=True)
    captured = {shape: _capture(runner, shape) for shape in by_tokens}
    runner.graphs = [captured[shape] for shape in shapes]
    if sizes := plan_piecewise_sizes(runner.platform.traits, runner.limits, runner.dispatch):
        runner.piecewise_graphs = PiecewiseModel(runner, sizes).capture()
    # The first step may write into these buffers before any read-back has waited for their copies.
    runner.platform.fence()()
    _wait_for_peers(config)


def _capture(runner: Runner, shape: GraphShape) -> Graph:
    size, depth, options = shape
    platform = runner.platform
    buffers = runner.create_buffers(
        StepShape(shape.tokens, size, runner.limits.max_positions, depth), options
    )
    padding = buffers.fill(Batch(), Purpose.CAPTURE)
    if options is not None:
        return Graph(size, depth, options, buffers, platform.capture(runner.forward, padding))
    replay_model = platform.capture(runner.compute, padding)

    def replay(step: Step) -> Tensor:
        # The host launches the sampling while the device is still running the model.
        platform.ops.begin_step()
        return runner.sample(step, replay_model(step))

    return Graph(size, depth, None, buffers, replay)


def _wait_for_peers(config: EngineConfig) -> None:
    """Waits on the host, where a rank that has failed shows as an error. A device's collective would hang."""
    if config.world_size > 1:
        peers.largest([0])
