"""Starts a pooling model: tries the operators, loads the weights and captures the graphs."""

from functools import partial

from npu_runtime.distributed.groups import Groups
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.errors import ConfigError
from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.layers.weights import TensorSource, Weights
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.traits import Traits
from npu_runtime.pooling.architecture import PoolingArchitecture
from npu_runtime.pooling.head import load_head
from npu_runtime.pooling.limits import resolve_limits
from npu_runtime.pooling.runner import PoolingRunner
from npu_runtime.runner.operator_sizes import OperatorSizes, linear_sizes, norm_shapes
from npu_runtime.runner.operator_trial import create_platform_after_trial

ONE_RANK = Groups(Group(), Group(), Group())


def start_pooling_runner(
    architecture: PoolingArchitecture, tensors: TensorSource, tokenizer: Tokenizer
) -> PoolingRunner:
    shape = architecture.shape
    config = architecture.config.on_device(0)
    platform = create_platform_after_trial(config, shape, partial(operator_sizes, architecture, tensors))
    limits = resolve_limits(architecture, platform.traits)
    try:
        with platform.activate():
            weights = Weights.of(tensors, platform.ops, ONE_RANK, platform.traits)
            with tensors.loading(shape.layers, shows_progress=True):
                head = load_head(weights, architecture, tokenizer)
                body = architecture.build(weights, limits.max_model_len)
            runner = PoolingRunner(platform, body, head, architecture.recipe.pooling_type, limits)
            runner.capture_pieces()
            if platform.is_asynchronous:
                runner.rehearse_largest_step()
    except RuntimeError as cause:
        raise ConfigError(
            f"the model failed to start on {platform.describe()}: {cause}\n"
            "If memory ran out, lower 'max_model_len' or 'max_num_batched_tokens'. Otherwise "
            "`triton-npu selftest` finds the operator or the graph at fault"
        ) from cause
    return runner


def operator_sizes(architecture: PoolingArchitecture, tensors: TensorSource, traits: Traits) -> OperatorSizes:
    shape = architecture.shape
    spec = architecture.spec
    linears = linear_sizes(lambda weights: architecture.build(weights, 1), tensors, traits)
    if not isinstance(spec, DecoderSpec):
        return OperatorSizes(shape, linears, experts=[], norms=[], mlp_widths=[spec.inner_size])
    mlp = spec.find(MlpSpec)
    assert mlp
    return OperatorSizes(
        shape, linears, experts=[], norms=norm_shapes(spec, shape), mlp_widths=[mlp.inner_size]
    )
