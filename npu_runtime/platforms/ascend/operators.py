"""The torch_npu calls that every Ascend chip has."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import ClassVar

import torch
import torch.nn.functional as F  # noqa: N812
import torch_npu
from torch import Tensor

from npu_runtime.platforms.ascend import preflight
from npu_runtime.platforms.ascend.device import FORMAT_NZ, NpuDevice
from npu_runtime.platforms.ascend.weight_formats import WeightFormats
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.operands import CacheShape, Matrix, PackedWeight
from npu_runtime.platforms.operators import Operators
from npu_runtime.platforms.pytorch import recurrence
from npu_runtime.platforms.pytorch.mixture import weighted_sum
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.step import Step

# The fused attention calls take a mask of this size, whatever the length of the sequences.
MASK_SIZE = 2048
# The vendor's codes for `split_item`, `group_type`, `group_list_type` and `quant_mode`, in that order.
ONE_OUTPUT = 2
BY_ROWS = 0
COUNTS = 1
UNQUANTISED = -1
# The optional call that `write_rows` makes.
ROW_WRITE = "index_copy_"
# Assumed: for rows shorter than this, a gather is slower than copying each part by itself.
_SHORTEST_GATHERED_ROW = 64


def future_mask(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).triu(1)


def to_nz(tensor: Tensor) -> Tensor:
    tiled: Tensor = torch_npu.npu_format_cast(tensor, FORMAT_NZ)
    return tiled


def with_head_size(heads: Tensor, size: int) -> Tensor:
    """Pads [T, H, D] with zeros, which change no score, and only add zeros to the end of each output."""
    missing = size - heads.shape[2]
    return F.pad(heads, (0, missing)) if missing else heads.contiguous()


def stack_of(parts: list[Tensor], count: int) -> Tensor:
    """For what was noted while `place_stack` ran. Of matrices without memory, that reads only the first."""
    stack = torch.stack(parts)
    return stack.new_empty((count, *stack.shape[1:])) if stack.is_meta else stack


def weight_only_grouped_matmul(
    rows: Tensor, stack: PackedWeight, offsets: Tensor, counts: Tensor, biases: Tensor | None
) -> Tensor:
    """Multiplies float rows, sorted by expert, by experts whose weights are int8 or 4-bit."""
    output: Tensor = torch_npu.npu_grouped_matmul(
        [rows],
        [stack.data],
        bias=listed(biases),
        antiquant_scale=[stack.scales],
        antiquant_offset=[offsets],
        group_list=counts,
        group_list_type=COUNTS,
        split_item=ONE_OUTPUT,
        group_type=BY_ROWS,
    )[0]
    return output


def listed(tensor: Tensor | None) -> list[Tensor] | None:
    """The grouped matmul takes each optional tensor in a list."""
    return None if tensor is None else [tensor]


def place_matmul_bias(ops: Operators, bias: Tensor) -> Tensor:
    """The fused matmuls take a float32 bias with bfloat16 inputs, and a float16 one with float16 inputs."""
    return ops.place_exact(bias) if ops.dtype == torch.bfloat16 else ops.place(bias)


class AscendOperators(TorchOperators):
    calls: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "rms_norm": ("npu_rms_norm",),
        "add_rms_norm": ("npu_add_rms_norm",),
        "rms_norm_across": ("npu_rms_norm",),
        "add_layer_norm": ("npu_add_layer_norm",),
        "swiglu": ("npu_swiglu",),
        "rotary": ("npu_apply_rotary_pos_emb",),
        "experts": ("npu_moe_init_routing_v2", "npu_grouped_matmul", "npu_moe_token_unpermute"),
    }
    # The first CANN release with a kernel for each of these calls. A newer torch_npu lists the call anyway.
    calls_from_cann: ClassVar[Mapping[str, tuple[int, int]]] = {}
    weight_formats: ClassVar[WeightFormats]
    # The rotated features of a token's query and key heads must fit one core's buffer.
    max_rotated_width = 76 * 128

    def __init__(self, npu: NpuDevice, dtype: torch.dtype) -> None:
        super().__init__(npu.torch_device, dtype)
        self.npu = npu
        self._attended: list[Step] | None = None
        self._gains: dict[tuple[int, float], Tensor] = {}

    @contextmanager
    def noting_attention(self) -> Iterator[list[Step]]:
        """Lists the step of each call that takes its lengths from the host."""
        self._attended = []
        try:
            yield self._attended
        finally:
            self._attended = None

    def fit(self, matrix: Matrix) -> Matrix:
        return self.weight_formats.fit(matrix, self.dtype)

    def check_step(self, step: Step, cache: CacheShape) -> None:
        for on_table in (step, *step.other_tables):
            preflight.check_tables(on_table, cache)

    def as_int64(self, indices: Tensor) -> Tensor:
        """One of the step's inputs, for the kernels that take no int32."""
        return self.once_a_step("int64", indices, indices.long)

    def write_rows(self, table: Tensor, rows: Tensor, values: Tensor) -> None:
        if ROW_WRITE in self.avoided_calls:
            # The fallback is `index_put_`, which takes two kernels, or the AI CPU on the 310P.
            super().write_rows(table, rows, values)
        else:
            table.index_copy_(0, self.as_int64(rows), values.to(table.dtype))

    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        """One gather makes every part contiguous, where each later kernel would copy its own part."""
        tokens = len(x)
        unit = math.gcd(*sizes)
        row_size = unit * math.prod(x.shape[2:])
        if tokens == 1 or len(sizes) == 1 or row_size < _SHORTEST_GATHERED_ROW:
            return super().split(x, sizes)
        units = [size // unit for size in sizes]

        def part_by_part() -> Tensor:
            rows = torch.arange(tokens * sum(units), dtype=torch.int32, device=self.device).view(tokens, -1)
            return torch.cat([part.flatten() for part in rows.split_with_sizes(units, dim=1)])

        order = self.once_a_step(("split", tokens, *units), None, part_by_part)
        parts = x.reshape(-1, row_size).index_select(0, order).split_with_sizes([tokens * n for n in units])
        return [part.view(tokens, size, *x.shape[2:]) for part, size in zip(parts, sizes, strict=True)]

    def scale_to_length(self, heads: Tensor, length: float) -> Tensor:
        """An RMS norm with a constant gain, which is one kernel."""
        size = heads.shape[2]
        if (size, length) not in self._gains:
            gain = length * size**-0.5
            self._gains[size, length] = torch.full((size,), gain, dtype=self.dtype, device=self.device)
        return self.rms_norm(heads, self._gains[size, length], recurrence.NORM_EPSILON / size)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        normed: Tensor = torch_npu.npu_rms_norm(x, weight, epsilon)[0]
        return normed

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, epsilon)
        return normed, total

    def rms_norm_across(
        self, parts: Sequence[Tensor], weights: Sequence[Tensor], epsilon: float, group: Group
    ) -> list[Tensor]:
        if group.size > 1:
            return super().rms_norm_across(parts, weights, epsilon, group)
        return [self.rms_norm(part, weight, epsilon) for part, weight in zip(parts, weights, strict=True)]

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Tensor:
        normed: Tensor = torch_npu.npu_add_layer_norm(x, residual, weight, bias, epsilon)[0]
        return normed

    def swiglu(self, x: Tensor) -> Tensor:
        gated: Tensor = torch_npu.npu_swiglu(x)
        return gated

    def rotary(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        size = cos_sin.shape[1]
        if size not in (64, 128) or (query.shape[1] + key.shape[1]) * size > self.max_rotated_width:
            return super().rotary(query, key, positions, cos_sin)
        (rotated_query,), (rotated_key,) = torch_npu.npu_apply_rotary_pos_emb(
            query[None, ..., :size].contiguous(),
            key[None, ..., :size].contiguous(),
            *self._angles(positions, cos_sin),
        )
        if size == query.shape[2]:
            return rotated_query, rotated_key
        query = torch.cat([rotated_query, query[..., size:]], dim=2)
        key = torch.cat([rotated_key, key[..., size:]], dim=2)
        return query, key

    def _angles(self, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and the sines, each [1, T, 1, R] with its R / 2 values twice."""

        def look_up() -> tuple[Tensor, Tensor]:
            halves = cos_sin.index_select(0, positions).view(1, len(positions), 2, -1).transpose(0, 2)
            both = halves.repeat(1, 1, 1, 2)
            return both[:1], both[1:]

        # A draft head may have a table of its own.
        return self.once_a_step(("angles", id(cos_sin)), positions, look_up)


def init_routing(
    x: Tensor, ids: Tensor, held: range, total: int, quant_mode: int = UNQUANTISED
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A row for each choice sorted by expert, each choice's row or -1, the groups, and the rows' scales."""
    routed: tuple[Tensor, Tensor, Tensor, Tensor] = torch_npu.npu_moe_init_routing_v2(
        x,
        ids,
        active_num=ids.numel(),
        expert_num=total,
        expert_tokens_num_type=COUNTS,
        expert_tokens_num_flag=True,
        quant_mode=quant_mode,
        active_expert_range=[held.start, held.stop],
    )
    return routed


def expert_of_each_row(ends: Tensor, rows: int) -> Tensor:
    """`ends` has the running totals of the experts' rows. The rows past them count as the last expert's."""
    places = torch.arange(rows, dtype=ends.dtype, device=ends.device)
    # The 310P would sum int32 on the AI CPU.
    return (places[:, None] >= ends[:-1]).sum(1, dtype=torch.float32).int()


def running_totals(counts: Tensor) -> Tensor:
    """They are int32, since an int64 cumsum runs on the AI CPU."""
    return counts.int().cumsum(0, dtype=torch.int32)


def gather_and_weigh(outputs: Tensor, places: Tensor, weights: Tensor, is_held: Tensor) -> Tensor:
    """Does what `npu_moe_token_unpermute` does, in PyTorch. The places must all be rows of `outputs`."""
    return weighted_sum(outputs.index_select(0, places).unflatten(0, weights.shape), weights, is_held)
