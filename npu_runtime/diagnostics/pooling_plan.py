"""How a model that embeds or scores would lie on a device that is not at hand."""

import math

from npu_runtime.diagnostics.layouts import Assumptions, device_bytes_of
from npu_runtime.diagnostics.outline import AbsentTensors, CountingOperators
from npu_runtime.diagnostics.plan import Plan, choose_rates, describe_size, describe_token_counts
from npu_runtime.layers.weights import Weights
from npu_runtime.platforms.registry import create_traits
from npu_runtime.pooling.architecture import PoolingArchitecture
from npu_runtime.pooling.limits import resolve_limits
from npu_runtime.pooling.startup import ONE_RANK


def plan_pooling(architecture: PoolingArchitecture, assumed: Assumptions, devices: int) -> Plan:
    """Leaves out the head, which is at most one small matrix."""
    traits = create_traits(architecture.config.on_device(0), architecture.shape)
    limits = resolve_limits(architecture, traits)
    ops = CountingOperators(traits)
    tensors = AbsentTensors(traits.dtype, architecture.scheme)
    architecture.build(Weights.of(tensors, ops, ONE_RANK, traits), limits.max_model_len)
    device_bytes = device_bytes_of(traits, assumed)
    needed_bytes = ops.placed_bytes + assumed.step_bytes
    step_size = describe_size(assumed.step_bytes)
    recipe = architecture.recipe
    facts = {
        "task": f"{'reranking' if recipe.scores_pairs else 'embedding'}, with {recipe.pooling_type} pooling",
        "layout": "1 rank" if devices == 1 else f"{devices} instances in config.pbtxt, of 1 rank each",
        "dtype": traits.describe_weights(),
        "assumed": f"{describe_size(device_bytes)} a device, of which a step takes {step_size}",
        "weights per rank": describe_size(ops.placed_bytes),
        "longest text": f"{limits.max_model_len:,} tokens",
        "step": f"up to {limits.max_num_batched_tokens:,} tokens, in up to {limits.max_num_seqs:,} texts",
        "piecewise sizes": describe_token_counts(limits.piecewise_sizes),
    }
    if needed_bytes > device_bytes:
        return Plan(
            facts | {"what would fit": f"a device of {describe_size(needed_bytes)} is enough"}, fits=False
        )
    rates = choose_rates(traits.peak_rates, assumed.bytes_per_second)
    if rates:
        tokens = limits.max_num_batched_tokens
        moving = sum(matmul.footprint.nbytes for matmul in ops.matmuls) / rates.bytes_per_second
        computing = 0.0
        for elements, footprint, _ in ops.matmuls:
            rate = (
                rates.int8_operations_per_second
                if footprint.int8_arithmetic
                else rates.float_operations_per_second
            )
            computing += 2 * tokens * elements / rate
        most = math.ceil(devices * tokens / max(moving, computing))
        facts["speed"] = f"an upper bound, not a measurement: at most {most:,} tokens/s"
    return Plan(facts, fits=True)
