"""MC2: the vendor's fused dispatch and combine, which move tokens between ranks with static shapes."""

import torch_npu
from torch import Tensor

from npu_runtime.platforms.ascend.aclnn_matmuls import AclnnMatmuls, takes_int8_rows
from npu_runtime.platforms.ascend.chip import Mc2Limits
from npu_runtime.platforms.ascend.operators import COUNTS
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.operands import Experts

CALLS = ("npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2")

_UNQUANTISED, _INT8_BY_TOKEN = 0, 2


class Mc2Exchange:
    """Every rank must bring equally many tokens."""

    def __init__(self, ops: AclnnMatmuls, group: Group, limits: Mc2Limits) -> None:
        self._ops = ops
        self._needs_tp_group = limits.needs_tp_group
        name = ops.npu.communicator_name(group)
        self._in_both_calls = {
            "group_ep": name,
            "ep_world_size": group.size,
            "ep_rank_id": group.rank,
            "comm_alg": limits.algorithm,
        }
        if limits.needs_tp_group:
            self._in_both_calls |= {"group_tp": name, "tp_world_size": 1, "tp_rank_id": 0}

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts, active: Tensor) -> Tensor:
        # For experts that take int8 rows, the tokens travel as int8, in half the bytes.
        int8 = takes_int8_rows(experts.gate_up)
        rows, scales, origins, counts, ep_counts, tp_counts, _ = torch_npu.npu_moe_distribute_dispatch_v2(
            x,
            ids,
            moe_expert_num=experts.total,
            x_active_mask=active,
            quant_mode=_INT8_BY_TOKEN if int8 else _UNQUANTISED,
            expert_token_nums_type=COUNTS,
            **self._in_both_calls,
        )
        combined: Tensor = torch_npu.npu_moe_distribute_combine_v2(
            self._ops.grouped_mlp(rows, scales if int8 else None, counts, experts),
            ids,
            origins,
            ep_counts,
            weights.float(),
            moe_expert_num=experts.total,
            x_active_mask=active,
            tp_send_counts=tp_counts if self._needs_tp_group else None,
            **self._in_both_calls,
        )
        return combined
