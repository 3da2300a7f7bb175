"""MC2: the vendor's fused dispatch and combine, which move tokens between ranks with static shapes."""

import torch_npu
from torch import Tensor

from npu_runtime.platforms.ascend.aclnn_operators import grouped_int8
from npu_runtime.platforms.ascend.chip import Mc2Limits
from npu_runtime.platforms.ascend.operators import AscendOperators
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.operands import Experts

CALLS = ("npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2")

_PREFIX_SUMS = 0
_UNQUANTISED, _INT8_BY_TOKEN = 0, 2


class Mc2Exchange:
    """Every rank must bring equally many tokens."""

    def __init__(self, ops: AscendOperators, group: Group, limits: Mc2Limits) -> None:
        self._ops, self._limits = ops, limits
        self._ranks = (ops.npu.communicator_name(group), group.size, group.rank)

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        ranks, algorithm, sends_weights = (
            (*self._ranks, experts.total),
            self._limits.algorithm,
            self._limits.sends_weights,
        )
        # For int8 experts the tokens travel as int8, in half the bytes.
        int8 = experts.gate_up.scales is not None
        rows, scales, origins, ends, counts, _, sent_weights = torch_npu.npu_moe_distribute_dispatch_v2(
            x,
            ids,
            *ranks,
            expert_scales=weights if sends_weights else None,
            quant_mode=_INT8_BY_TOKEN if int8 else _UNQUANTISED,
            expert_token_nums_type=_PREFIX_SUMS,
            comm_alg=algorithm,
        )
        if int8:
            hidden = self._ops.swiglu(grouped_int8(rows, scales, ends, experts.gate_up, x.dtype))
            outputs = self._ops.grouped_linear(hidden, ends, experts.down)
        else:
            outputs = self._ops.grouped_mlp(rows, ends, experts)
        combined: Tensor = torch_npu.npu_moe_distribute_combine_v2(
            outputs,
            ids,
            origins,
            counts,
            weights,
            *ranks,
            expand_scales=sent_weights if sends_weights else None,
            comm_alg=algorithm,
        )
        return combined
