"""The torch_npu calls that every Ascend chip has."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar

import torch
import torch_npu
from torch import Tensor

from npu_runtime.platforms.ascend import preflight
from npu_runtime.platforms.ascend.device import FORMAT_NZ, NpuDevice
from npu_runtime.platforms.int8 import as_float
from npu_runtime.platforms.operands import CacheShape, Experts, Matrix, PackedWeight
from npu_runtime.platforms.operators import Operators
from npu_runtime.step import Step

# The fused attention calls take a mask of this size, whatever the length of the sequences.
MASK_SIZE = 2048
ONE_OUTPUT, BY_ROWS = 2, 0
_COUNTS = 1
_MAX_INT8_WIDTH = 65535


def future_mask(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).triu(1)


def to_nz(tensor: Tensor) -> Tensor:
    tiled: Tensor = torch_npu.npu_format_cast(tensor, FORMAT_NZ)
    return tiled


class AscendOperators(Operators):
    calls: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "rms_norm": ("npu_rms_norm",),
        "add_rms_norm": ("npu_add_rms_norm",),
        "swiglu": ("npu_swiglu",),
        "rotary": ("npu_apply_rotary_pos_emb",),
        "experts": ("npu_moe_init_routing_v2", "npu_grouped_matmul", "npu_moe_token_unpermute"),
    }
    int8_width_step = 1

    def __init__(self, npu: NpuDevice, dtype: torch.dtype) -> None:
        super().__init__(npu.torch_device, dtype)
        self.npu = npu
        self._attended: list[Step] | None = None

    @contextmanager
    def noting_attention(self) -> Iterator[list[Step]]:
        """Lists the step of each call that takes its lengths from the host."""
        self._attended = []
        try:
            yield self._attended
        finally:
            self._attended = None

    def fit(self, matrix: Matrix) -> Matrix:
        """In floats, if the chip's int8 products do not take its size."""
        fits = all(width % self.int8_width_step == 0 and width <= _MAX_INT8_WIDTH for width in matrix.shape)
        return matrix if fits else as_float(matrix, self.dtype)

    def check_step(self, step: Step, cache: CacheShape) -> None:
        preflight.check_tables(step, cache)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        normed: Tensor = torch_npu.npu_rms_norm(x, weight, epsilon)[0]
        return normed

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, epsilon)
        return normed, total

    def swiglu(self, x: Tensor) -> Tensor:
        gated: Tensor = torch_npu.npu_swiglu(x)
        return gated

    def rotary(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        tokens, _, head_size = query.shape
        if head_size not in (64, 128) or cos_sin.shape[1] != head_size:
            return super().rotary(query, key, positions, cos_sin)
        halves = cos_sin.index_select(0, positions).view(1, tokens, 2, -1).transpose(0, 2)
        both = halves.repeat(1, 1, 1, 2)
        query, key = torch_npu.npu_apply_rotary_pos_emb(
            query.contiguous()[None], key.contiguous()[None], both[:1], both[1:]
        )
        return query[0], key[0]

    def experts(self, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        rows, places, ends = self.sort_by_expert(x, ids, experts.held, experts.total)
        return self.combine(self.grouped_mlp(rows, ends, experts), places, weights, ends, experts)

    def sort_by_expert(
        self, x: Tensor, ids: Tensor, held: range, total: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A row for each choice, each choice's place among them or -1, and the end of each expert's rows."""
        rows, places, counts = init_routing(x, ids, held, total)
        return rows, places, counts.cumsum(0)

    def grouped_mlp(self, rows: Tensor, ends: Tensor, experts: Experts) -> Tensor:
        """Of rows that are sorted by expert. Those past the last group's end come back unwritten."""
        hidden = self.swiglu(self.grouped_linear(rows, ends, experts.gate_up))
        return self.grouped_linear(hidden, ends, experts.down)

    def grouped_linear(self, rows: Tensor, ends: Tensor, stack: PackedWeight) -> Tensor:
        product: Tensor = torch_npu.npu_grouped_matmul(
            [rows], [stack.data], group_list=ends, split_item=ONE_OUTPUT, group_type=BY_ROWS
        )[0]
        return product

    def combine(
        self, outputs: Tensor, places: Tensor, weights: Tensor, ends: Tensor, experts: Experts
    ) -> Tensor:
        if len(experts.held) < experts.total:
            # A choice that another rank holds has the place -1, and then the last row is unwritten. As a row
            # of zeros it serves them all, where a weight of zero would not cancel a NaN.
            outputs[-1:].masked_fill_(ends[-1:, None] < len(outputs), 0)
            places = places.masked_fill(places < 0, len(outputs) - 1)
        combined: Tensor = torch_npu.npu_moe_token_unpermute(outputs, places, weights.to(outputs.dtype))
        return combined


def init_routing(x: Tensor, ids: Tensor, held: range, total: int) -> tuple[Tensor, Tensor, Tensor]:
    rows, places, counts, _ = torch_npu.npu_moe_init_routing_v2(
        x,
        ids,
        active_num=ids.numel(),
        expert_num=total,
        expert_tokens_num_type=_COUNTS,
        expert_tokens_num_flag=True,
        active_expert_range=[held.start, held.stop],
    )
    return rows, places, counts
