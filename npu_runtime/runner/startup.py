"""Starts one rank: loads the model, sizes and allocates the cache, and captures the graphs."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from npu_runtime.cache_spec import CacheLayout
from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.checkpoint.integer_scheme import W8A16, IntegerScheme
from npu_runtime.checkpoint.schemes import Mxfp4
from npu_runtime.config import EngineConfig
from npu_runtime.distributed import peers
from npu_runtime.errors import ConfigError
from npu_runtime.moe.load import ExpertLoad
from npu_runtime.platforms.platform import Platform
from npu_runtime.platforms.traits import ModelShape, Traits
from npu_runtime.runner.batch import Batch
from npu_runtime.runner.blueprint import Blueprint, cache_spec_of
from npu_runtime.runner.buffers import StepShape
from npu_runtime.runner.cache_sizing import CacheSizer
from npu_runtime.runner.caches import Caches, measure_bytes
from npu_runtime.runner.graph_plan import (
    GraphShape,
    largest_of_each_depth,
    plan_graph_shapes,
    plan_piecewise_sizes,
)
from npu_runtime.runner.limits import Limits
from npu_runtime.runner.operator_trial import create_checked_platform
from npu_runtime.runner.piecewise import PiecewiseModel
from npu_runtime.runner.profile import measure_cache_budgets
from npu_runtime.runner.runner import Graph, LoadedModel, Runner
from npu_runtime.speculation.auto import resolve_auto
from npu_runtime.speculation.head_files import find_head
from npu_runtime.speculation.rotation import open_rotation, rotation_to_undo
from npu_runtime.step import Purpose, Step

if TYPE_CHECKING:
    from npu_runtime.runner.tower_startup import TowerStart

logger = logging.getLogger(__name__)


def start_runner(config: EngineConfig, checkpoint: Checkpoint) -> Runner:
    """With several ranks, all of them call this at the same time."""
    config = resolve_auto(config, checkpoint.architecture, checkpoint.tensors)
    shape = checkpoint.architecture.shape(config)
    tower = None
    if checkpoint.architecture.has_tower:
        # Imported here, since most models have none.
        from npu_runtime.runner.tower_startup import TowerStart

        tower = TowerStart(config, checkpoint)
        shape = replace(shape, tower=tower.shape)
    platform = create_checked_platform(config, shape, checkpoint)
    blueprint = Blueprint(checkpoint.architecture.spec, platform.traits)
    if checkpoint.has_cache_scales:
        _report_cache_scales(platform.traits)
    scheme = checkpoint.architecture.scheme
    if isinstance(scheme, Mxfp4):
        _report_mxfp4(platform.traits)
    if isinstance(scheme, IntegerScheme) and W8A16 in scheme.formats:
        _report_w8a16(platform.traits)
    try:
        with platform.activate():
            model = _load_model(config, checkpoint, shape, platform, blueprint)
            runner = _allocate_cache(config, model, blueprint.limits, tower)
            _capture_graphs(config, runner)
    except RuntimeError as cause:
        raise ConfigError(
            f"the model failed to start on {platform.describe()}: {cause}\n"
            "Unless memory ran out, `triton-npu selftest` finds the operator or the graph at fault"
        ) from cause
    return runner


def _report_cache_scales(traits: Traits) -> None:
    if traits.layers_prepare_int8_cache:
        verdict = "are in use"
    elif traits.config.wants_int8_cache:
        verdict = "are not used, since this platform finds a scale for each token"
    else:
        verdict = "are not used, since 'kv_cache_dtype' is not int8"
    logger.info("the checkpoint's scales for an int8 KV cache %s", verdict)


def _report_mxfp4(traits: Traits) -> None:
    asked = traits.config.quantization
    if traits.holds_mxfp4:
        logger.info("the experts stay in MXFP4")
    elif asked in ("int8", "int4"):
        target = asked if traits.holds_int4 else "int8"
        logger.info("this platform has no MXFP4, so the experts are quantised again, to %s", target)
    else:
        logger.warning(
            "this platform has no MXFP4, so the experts are widened to %s, and take several times the "
            'memory; "quantization": "int8" or "int4" saves some of it',
            str(traits.dtype).removeprefix("torch."),
        )


def _report_w8a16(traits: Traits) -> None:
    if traits.holds_w8a16:
        return
    if traits.config.quantization in ("int8", "int4"):
        logger.info("this platform has no W8A16, so the inputs of those weights are rounded to int8")
    else:
        logger.warning(
            'this platform has no W8A16, so those weights are widened to floats; "quantization": "int8" '
            "keeps them, and rounds their inputs too"
        )


def _load_model(
    config: EngineConfig, checkpoint: Checkpoint, shape: ModelShape, platform: Platform, blueprint: Blueprint
) -> LoadedModel:
    dispatch = blueprint.dispatch
    counted_experts = shape.routing.experts if shape.routing and not config.disable_log_stats else 0
    expert_load = ExpertLoad(platform.ops, counted_experts)
    head_files = find_head(config.head_name, config.download_dir) if config.head_name else None
    if head_files and (rotation_file := rotation_to_undo(config, checkpoint.architecture)):
        head_files = head_files._replace(rotation=open_rotation(rotation_file))
    _wait_for_peers(config)
    mc2 = platform.open_mc2(dispatch.capacity // config.tensor_parallel_size) if dispatch.uses_mc2 else None
    layers = len(checkpoint.architecture.spec.layers)
    with checkpoint.tensors.loading(layers, shows_progress=peers.own_rank() % config.ranks_per_node == 0):
        decoder, head = blueprint.build(
            platform.ops, checkpoint.tensors, head_files, platform.form_group, expert_load, mc2
        )
    _wait_for_peers(config)
    in_lockstep = config.data_parallel_size > 1 and shape.routing is not None
    return LoadedModel(platform, decoder, head, dispatch, expert_load, in_lockstep)


def _allocate_cache(
    config: EngineConfig, model: LoadedModel, limits: Limits, tower: "TowerStart | None"
) -> Runner:
    platform = model.platform
    spec = cache_spec_of(model.decoder, model.head)
    sizes = measure_bytes(platform.ops, spec, limits.block_size)
    sizer = CacheSizer(config, limits, spec, sizes, platform.traits.cache_sharing)
    layout, with_tower = _choose_layouts(config, model, sizer, tower)
    is_too_small = config.max_model_len and sizer.longest_request(layout) < config.max_model_len
    has_pieces = bool(plan_piecewise_sizes(platform.traits, limits, model.dispatch))
    if is_too_small and has_pieces and config.compilation_config.wants_whole_graphs:
        platform.traits.captures_pieces = False
        layout, with_tower = _choose_layouts(config, model, sizer, tower)
        if sizer.longest_request(layout) == config.max_model_len:
            logger.warning("prefills run eagerly, since 'max_model_len' leaves no memory for their graphs")
    loaded_tower = tower.load_if_it_fits(model, sizer, layout, with_tower) if tower else None
    layout = with_tower if loaded_tower else layout
    limits = replace(sizer.fit_limits(layout), has_mrope=bool(loaded_tower and loaded_tower.has_mrope))
    return Runner(model, limits, Caches(platform, spec, layout), loaded_tower, tower.absence if tower else "")


def _choose_layouts(
    config: EngineConfig, model: LoadedModel, sizer: CacheSizer, tower: "TowerStart | None"
) -> tuple[CacheLayout, CacheLayout]:
    """The layout beside all that the model needs, and the one beside a tower that it can do without too."""
    sizes = tower.sizes(model, sizer) if tower else None
    budgets = [0] if config.num_gpu_blocks_override else measure_cache_budgets(model, sizer, sizes)
    if config.world_size > 1:
        # Every rank must come to the same layout, so the smallest budget counts.
        budgets = [-negated for negated in peers.largest([-budget for budget in budgets])]
    with_tower = sizer.layout_for(budgets[-1])
    return sizer.layout_for(budgets[0]) if sizes and sizes.tower.is_optional else with_tower, with_tower


def _capture_graphs(config: EngineConfig, runner: Runner) -> None:
    shapes = plan_graph_shapes(runner.platform.traits, runner.limits, runner.dispatch)
    _wait_for_peers(config)
    # Largest first, so that the smaller graphs fit into the memory that it leaves in the shared pool.
    by_tokens = sorted(shapes, key=lambda shape: shape.tokens, reverse=True)
    largest = largest_of_each_depth(shapes)
    captured = {shape: _capture(runner, shape, may_wait=shape not in largest) for shape in by_tokens}
    runner.graphs = [captured[shape] for shape in shapes]
    if sizes := plan_piecewise_sizes(runner.platform.traits, runner.limits, runner.dispatch):
        runner.piecewise_graphs = PiecewiseModel(runner, sizes).capture()
    # The first step may write into these buffers before any read-back has waited for their copies.
    runner.platform.fence()()
    _wait_for_peers(config)


def _capture(runner: Runner, shape: GraphShape, may_wait: bool) -> Graph:
    size, depth, options = shape
    platform = runner.platform
    capture = platform.capture_on_demand if may_wait else platform.capture
    buffers = runner.create_buffers(
        StepShape(shape.tokens, size, runner.limits.max_positions, depth), options
    )
    padding = buffers.fill(Batch(), Purpose.CAPTURE)
    if options is not None:
        return Graph(size, depth, options, buffers, capture(runner.forward, padding))
    replay_model = capture(runner.compute, padding)

    def replay(step: Step) -> Tensor:
        # The host launches the sampling while the device is still running the model.
        platform.ops.begin_step()
        return runner.sample(step, replay_model(step))

    return Graph(size, depth, None, buffers, replay)


def _wait_for_peers(config: EngineConfig) -> None:
    """Waits on the host, where a rank that has failed shows as an error. A device's collective would hang."""
    if config.world_size > 1:
        peers.largest([0])
