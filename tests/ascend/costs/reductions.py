"""Sums, extremes, scans and sorts. CANN's kernels give int32 indices, which are then cast to int64."""

import torch

from tests.ascend.costs.kernels import Unit
from tests.ascend.costs.launcher import rule
from tests.ascend.costs.operands import Operand, temporary
from tests.emulator.memory import expect

# The longest run of booleans that float32 counts exactly.
_EXACT_IN_FLOAT32 = 2**24


def _reduce(launcher, kernel, x, dtype, result):
    return launcher.run(kernel, launcher.take(x, dtype), result.like(dtype))


@rule("sum", "ops-math math/reduce_sum/op_api/aclnn_reduce_sum.cpp")
def total(launcher, x, result):
    counts = (x.dtype, result.dtype) == (torch.bool, torch.int64)
    in_float32 = counts and x.elements < _EXACT_IN_FLOAT32 * result.elements
    return _reduce(launcher, "ReduceSum", x, torch.float32 if in_float32 else result.dtype, result)


@rule("mean", "ops-math math/reduce_mean/op_api/aclnn_mean.cpp")
def mean(launcher, x, result):
    return _reduce(launcher, "ReduceMean", x, result.dtype, result)


@rule("prod", "ops-math math/reduce_prod/op_api/reduce_prod.cpp")
def product(launcher, x, result):
    return _reduce(launcher, "ReduceProd", x, result.dtype, result)


@rule("any all", "ops-math math/reduce_any/op_api/aclnn_any.cpp")
def any_or_all(launcher, name, x, result):
    as_it_is = x.dtype.is_floating_point and not launcher.is_310p
    x = launcher.take(x, x.dtype if as_it_is else torch.bool)
    return launcher.run(f"Reduce{name.title()}", x, result.like(torch.bool))


@rule("amax amin", "ops-math math/reduce_max/op_api/aclnn_amax.cpp")
def extreme(launcher, name, x, result):
    dtype = torch.float32 if x.dtype == torch.bool else x.dtype
    return _reduce(launcher, f"Reduce{name[-3:].title()}", x, dtype, result)


@rule("max min", "ops-math math/arg_max_with_value/op_api/aclnn_max_dim.cpp")
def extreme_with_index(launcher, name, x, result):
    if isinstance(result, Operand):
        return extreme(launcher, name, x, result)
    values, indices = result
    in_float32 = x.dtype == torch.bool or (x.dtype == torch.int64 and launcher.is_310p)
    x = launcher.take(x, torch.float32 if in_float32 else x.dtype)
    return launcher.run(f"Arg{name.title()}WithValue", x, (values.like(x.dtype), indices.like(torch.int32)))


@rule("argmax argmin", "ops-math math/arg_max_v2/op_api/aclnn_argmax.cpp")
def index_of_extreme(launcher, name, x, result):
    kernel = "ArgMaxV2" if name == "argmax" else "ArgMin"
    return launcher.run(kernel, launcher.contiguous(x), result.like(torch.int32))


@rule("logsumexp", "ops-math math/reduce_log_sum_exp/op_api/aclnn_logsumexp.cpp")
def log_sum_exp(launcher, x, result):
    x = launcher.take(x, torch.float32)
    peak = launcher.run("ReduceMax", x, result.like(x.dtype))
    launcher.run("Abs", peak, peak)
    is_infinite = launcher.run("Equal", peak, peak.like(torch.bool))
    launcher.run("MaskedFill", (peak, is_infinite), peak)
    launcher.run("Sub", (x, peak), x)
    launcher.run("ReduceLogSumExp", x, peak)
    return launcher.run("Add", (peak, peak), peak)


@rule("linalg_vector_norm", "ops-nn norm/lp_norm_v2/op_api/aclnn_linalg_vector_norm.cpp")
def vector_norm(launcher, x, result):
    if not launcher.is_310p:
        return _reduce(launcher, "LpNormV2", x, result.dtype, result)
    sums = _reduce(launcher, "LpNormReduceV2", x, torch.float32, result)
    return launcher.run("LpNormUpdateV2", sums, sums)


@rule("native_layer_norm", "ops-nn norm/layer_norm_v4/op_host/op_api/aclnn_layer_norm.cpp")
def layer_norm(launcher, x, weight, bias, result):
    expect(weight is not None and bias is not None, "no verdict for a norm without a weight or a bias")
    launcher.launch("LayerNorm", Unit.AI_CORE, list(map(launcher.contiguous, (x, weight, bias))), result)


@rule("cumsum", "ops-math math/cumsum/op_api/aclnn_cumsum.cpp")
def running_sum(launcher, x, result):
    return _reduce(launcher, "Cumsum", x, result.dtype, result)


@rule("histc", "ops-math math/histogram_v2/op_host/op_api/aclnn_histc.cpp")
def histogram(launcher, x, arguments, result):
    expect(arguments["min"] != arguments["max"], "no verdict for a histogram that finds its own range")
    return launcher.run("HistogramV2", launcher.contiguous(x), result.like(torch.int32))


def sort_last_axis(launcher, x):
    """Counted as one pass. The kernel's own merge passes are not published."""
    return launcher.run("Sort", x, (x.like(), x.like(torch.int32)))


@rule("sort", "ops-math math/sort/op_api/aclnn_sort.cpp")
def sort(launcher, x, dim, result):
    if x.shape[dim] == 1:
        return launcher.contiguous(x), launcher.run("Fill", (), result[1].like())
    dtype = {torch.bfloat16: torch.float32, torch.bool: torch.uint8}.get(x.dtype)
    outputs = sort_last_axis(launcher, launcher.transpose(launcher.take(x, dtype), dim))
    return [launcher.transpose(output, dim) for output in outputs]


@rule("topk", "ops-nn index/gather_elements/op_api/aclnn_topk.cpp")
def top_k(launcher, x, k, dim):
    def best(source, count):
        values = temporary((*source.shape[:-1], count), source.dtype)
        return launcher.run("TopKV2", source, (values, values.like(torch.int32)))

    is_last_axis = dim % len(x.shape) == len(x.shape) - 1
    x = launcher.transpose(launcher.contiguous(x), dim)
    if k >= 8 or not is_last_axis:
        return [launcher.transpose(output, dim) for output in best(x, k)]
    # A small k is taken from the best 32.
    values, indices = best(best(x, min(32, x.shape[-1]))[0], k)
    launcher.launch("GatherElements", Unit.AI_CORE, indices, indices, indices)
    return values, indices
