"""MC2: the vendor's fused dispatch and combine, which move tokens between ranks with static shapes."""

import os

import torch_npu
from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.platforms.ascend.aclnn_operators import grouped_int8
from npu_runtime.platforms.ascend.chips import Mc2Limits
from npu_runtime.platforms.ascend.operators import AscendOperators
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.operands import Experts
from npu_runtime.platforms.traits import ModelShape

CALLS = ("npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2")

_BUFFER_VARIABLE, _DEFAULT_BUFFER_MB = "HCCL_BUFFSIZE", 200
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


def reserve_buffer(model: ModelShape, ranks: int, tokens_per_rank: int) -> None:
    """Sizes HCCL's buffer for the case that every token goes to one rank. Call before any collective."""
    assert model.routing
    # The A3's formula, with the A2's fixed part, covers both chips.
    row_bytes = -(-(2 * model.hidden_size + 96) // 512) * 512
    rows = tokens_per_rank * (model.routing.experts + model.routing.top_k + 1)
    needed = -(-2 * rows * row_bytes // 2**20) + 4
    given = os.environ.setdefault(_BUFFER_VARIABLE, str(max(needed, _DEFAULT_BUFFER_MB)))
    if not given.strip().isdecimal() or int(given) < needed:
        raise ConfigError(
            f"{_BUFFER_VARIABLE} must be at least {needed} for {tokens_per_rank} tokens on each of {ranks} "
            "ranks; unset it in a new process, or lower 'max_num_seqs'"
        )
