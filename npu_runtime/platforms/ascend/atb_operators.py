"""The 310P: float16, NZ weights and cache, and attention from the ATB library."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import ClassVar, NamedTuple, cast

import torch
import torch.nn.functional as F  # noqa: N812
import torch_npu
from torch import Tensor

from npu_runtime.platforms.ascend import preflight, static_int8
from npu_runtime.platforms.ascend.device import FORMAT_ND, NpuDevice
from npu_runtime.platforms.ascend.operators import (
    BY_ROWS,
    MASK_SIZE,
    ONE_OUTPUT,
    ROW_WRITE,
    AscendOperators,
    expert_of_each_row,
    future_mask,
    gather_and_weigh,
    init_routing,
    listed,
    stack_of,
    to_nz,
    with_head_size,
)
from npu_runtime.platforms.ascend.stack import release
from npu_runtime.platforms.ascend.weight_formats import FORMATS_310P
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.lora import LoraSlots
from npu_runtime.platforms.operands import (
    CacheShape,
    Experts,
    Int8Matrix,
    KvCache,
    Matrix,
    PackedWeight,
    Routing,
)
from npu_runtime.platforms.pytorch.attention import hidden_keys
from npu_runtime.platforms.pytorch.lora import StackedSlots
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.platforms.pytorch.runs import equal_length_runs, join
from npu_runtime.platforms.pytorch.sliding_window import blocks_in_window
from npu_runtime.step import Step, TextStep

TILE = 16
_FIXED_MASK_CALLS = ("_npu_flash_attention_v3", "_npu_paged_attention_splitfuse_v2")
# torch_npu has those calls whether or not the NNAL beside it knows their mask types.
_FIXED_MASKS_FROM_CANN = (9, 1)
_FLASH_FIXED_MASK, _SPLITFUSE_FIXED_MASK = 3, 5
_SPLITFUSE_HIDDEN = -10000
_MAX_ROUTED_ROWS = 1024
_SWIGLU_WIDTH_STEP = 64
_SLOTS_CLEARED_AT_ONCE = 2048
# A matmul reads plain matrices in place only if they consist of whole tiles of this size.
_MATMUL_TILE = 16
# The widths that the fused call for the experts' weighted sum takes.
_COMBINED_WIDTHS = range(128, 10241, 128)


class _Prefill(NamedTuple):
    """What all layers share in a step with a prompt in it."""

    query_lens: Tensor  # on the host
    nothing_cached: bool
    mask: Tensor


class NzLinear(Linear):
    """Its weight is float16, in the NZ format."""

    def __call__(self, x: Tensor) -> Tensor:
        # With an NZ weight and a bias, torch_npu takes a legacy operator that a graph cannot capture.
        output = F.linear(x, self.weight.data)
        return output if self.bias is None else output + self.bias


class GroupedInt8Linear(Linear):
    """Quantises each token of the input with a scale of its own. Its weight is a stack of one matrix.

    It uses the grouped matmul, since vllm-ascend reports wrong results from the plain one's token scales.
    """

    def __call__(self, x: Tensor) -> Tensor:
        ends = torch.full((1,), len(x), dtype=torch.int64, device=x.device)
        output: Tensor = torch_npu.npu_quant_grouped_matmul_dequant(
            x, self.weight.data, self.weight.scales, ends
        )
        return output if self.bias is None else output + self.bias


class AtbOperators(AscendOperators):
    calls: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **AscendOperators.calls,
        "linear": ("npu_format_cast",),
        "write_kv": ("_npu_reshape_and_cache",),
        "paged_attention": ("_npu_paged_attention", "_npu_flash_attention", "_npu_paged_attention_splitfuse"),
        "packed_attention": ("_npu_flash_attention_unpad", "_npu_flash_attention"),
        "route": ("npu_moe_gating_top_k_softmax",),
    }
    int8_calls: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "linear": ("npu_quant_grouped_matmul_dequant", *static_int8.CALLS),
        "experts": ("npu_quant_grouped_matmul_dequant",),
    }
    # This chip has no 4-bit matmul, so it requantises such weights to int8.
    int4_calls = int8_calls
    optional_calls: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "causal_conv1d": (ROW_WRITE,),
        "gated_delta_rule": (ROW_WRITE,),
    }
    weight_formats = FORMATS_310P
    max_rotated_width = 127 * 128
    shared_layouts = (
        frozenset({"write_kv", "paged_attention", "allocate_kv", "read_kv"}),
        frozenset({"experts", "pack_experts"}),
    )

    def __init__(self, npu: NpuDevice, dtype: torch.dtype) -> None:
        super().__init__(npu, dtype)
        self._has_fixed_masks = (
            all(map(npu.has_operator, _FIXED_MASK_CALLS))
            and release(npu.cann_version) >= _FIXED_MASKS_FROM_CANN
        )
        if self._has_fixed_masks:
            future = future_mask(MASK_SIZE).to(self.device)
            self._flash_mask = _tiled_mask(future)
            self._splitfuse_mask = _additive(future, _SPLITFUSE_HIDDEN)

    def pack_linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        weight = self.fit(weight)
        if isinstance(weight, Tensor):
            plain = super().pack_linear(weight, bias)
            return NzLinear(_to_nz(plain.weight), plain.bias)
        assert isinstance(weight, Int8Matrix)
        if weight.static_input:
            # This chip wants the tiles of the untransposed matrix.
            return static_int8.pack(self, weight, bias, to_nz(self.place_integers(weight.values)).T)
        stack = self._pack_int8([weight], 1)
        return GroupedInt8Linear(stack, None if bias is None else self.place(bias))

    def pack_tied_head(self, embedding: PackedWeight) -> Linear:
        # A copy, since look-ups need the plain layout.
        return NzLinear(_to_nz(embedding), None)

    def add_lora(self, out: Tensor, x: Tensor, lora: LoraSlots, slots: Tensor) -> Tensor:
        """Pads the rows to whole tiles, or each matmul would first convert all the slots to NZ."""
        assert isinstance(lora, StackedSlots)
        rows = len(x)
        if padding := -rows % _MATMUL_TILE:
            x = F.pad(x, (0, 0, 0, padding))
            slots = self.once_a_step("in whole tiles", slots, partial(F.pad, slots, (0, padding)))
        return out + (lora.reduce(self, x, slots) @ lora.up)[:rows]

    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        later = map(self.fit, matrices)
        first = next(later)
        fitted = chain([first], later)
        if isinstance(first, Tensor):
            stack = super().pack_experts(fitted, count)
            return replace(stack, data=to_nz(stack.data))
        return self._pack_int8(cast(Iterable[Int8Matrix], fitted), count)

    def _pack_int8(self, matrices: Iterable[Int8Matrix], count: int) -> PackedWeight:
        scales = []

        def values() -> Iterator[Tensor]:
            for matrix in matrices:
                # A view would keep the matrix's whole file mapped.
                scales.append(matrix.scales.clone())
                yield matrix.values

        data = to_nz(self.place_stack(values(), count))
        _, outputs, inputs = data.shape
        return PackedWeight(data, outputs, inputs, self.place_exact(stack_of(scales, count)))

    def allocate_kv(self, shape: CacheShape) -> KvCache:
        keys, values = (self.npu.empty_nz(_cache_layout(shape), self.dtype) for _ in range(2))
        cache, slots = KvCache(keys, values, shape), shape.blocks * shape.block_size
        # `zero_` is documented only for the plain format, and casting plain zeros needs the memory twice.
        for part in torch.arange(slots, dtype=torch.int32).split(_SLOTS_CLEARED_AT_ONCE):
            self.clear_kv(cache, self.place_integers(part))
        return cache

    def grouped_linear(
        self, rows: Tensor, ends: Tensor, stack: PackedWeight, biases: Tensor | None
    ) -> Tensor:
        """`ends` holds prefix sums. The rows past the last group come back unwritten."""
        output: Tensor
        if stack.scales is None:
            output = torch_npu.npu_grouped_matmul(
                [rows],
                [stack.data],
                bias=listed(biases),
                group_list=ends,
                split_item=ONE_OUTPUT,
                group_type=BY_ROWS,
            )[0]
            return output
        output = torch_npu.npu_quant_grouped_matmul_dequant(rows, stack.data, stack.scales, ends)
        if biases is None:
            return output
        return output + biases.index_select(0, expert_of_each_row(ends, len(rows)))

    def swiglu(self, x: Tensor) -> Tensor:
        return TorchOperators.swiglu(self, x) if x.shape[1] % _SWIGLU_WIDTH_STEP else super().swiglu(x)

    def write_kv(self, key: Tensor, value: Tensor, cache: KvCache, slots: Tensor) -> None:
        torch_npu._npu_reshape_and_cache(
            key=key.contiguous(),
            value=value.contiguous(),
            key_cache=cache.keys,
            value_cache=cache.values,
            slot_indices=slots,
        )

    def read_kv(self, cache: KvCache, block_table: Tensor) -> tuple[Tensor, Tensor]:
        def read(tiled: Tensor) -> Tensor:
            blocks: Tensor = torch_npu.npu_format_cast(tiled, FORMAT_ND)[block_table]
            return blocks.transpose(2, 3).reshape(
                len(block_table), -1, cache.shape.kv_heads, cache.shape.head_size
            )

        return read(cache.keys), read(cache.values)

    def paged_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: KvCache,
        step: Step,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        assert sinks is None, "a model with sinks gets the PyTorch attention on this chip"
        preflight.check_tensors(query, cache, step, _cache_layout(cache.shape), self.dtype)
        query = query.contiguous()
        out = torch.empty_like(query)
        common = {
            "query": query,
            "num_heads": query.shape[1],
            "num_kv_heads": cache.shape.kv_heads,
            "scale_value": scale,
            "out": out,
        }
        paged = {
            "key_cache": cache.keys,
            "value_cache": cache.values,
            "block_table": step.block_table,
            "context_lens": step.context_lens,
        }
        # A step's block tables share their positions, and a draft head's passes share their table.
        table_id = id(step.block_table)
        if 0 < step.window < step.block_table.shape[1] * cache.shape.block_size:
            windowed = self.once_a_step(
                ("window", step.window, table_id), step.positions, lambda: _in_window(step, cache.shape)
            )
            torch_npu._npu_paged_attention_splitfuse(**common, **paged | windowed)
            return out

        if len(query) == len(step.host_query_ends):
            torch_npu._npu_paged_attention(**common, **paged)
            return out

        if step.depth and not (step.num_prefills or self._has_fixed_masks):
            # Tiling a mask takes a legacy operator, which no graph can hold. Rows of one token need none.
            by_token = self.once_a_step(("by token", table_id), step.positions, lambda: _by_token(step))
            torch_npu._npu_paged_attention(**common, **paged | by_token)
            return out

        prefill = self.once_a_step("prefill", step.positions, lambda: self._prepare(step, cache.shape))
        common |= {"mask": prefill.mask, "seq_len": prefill.query_lens}
        if prefill.nothing_cached:
            common |= {"key": key.contiguous(), "value": value.contiguous()}
            if self._has_fixed_masks:
                torch_npu._npu_flash_attention_v3(**common, mask_type=_FLASH_FIXED_MASK)
            else:
                torch_npu._npu_flash_attention(**common)
        elif self._has_fixed_masks:
            torch_npu._npu_paged_attention_splitfuse_v2(**common, **paged, mask_type=_SPLITFUSE_FIXED_MASK)
        else:
            torch_npu._npu_paged_attention_splitfuse(**common, **paged)
        return out

    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, step: TextStep, scale: float, is_causal: bool
    ) -> Tensor:
        size = query.shape[2]
        # 128 is what vllm-ascend pads such heads of a vision tower to.
        padded = 128 if 64 < size < 128 and not is_causal else size + -size % TILE
        query, key, value = (with_head_size(x, padded) for x in (query, key, value))
        out = torch.empty_like(query)
        lengths = self.once_a_step(
            "text lengths", step.query_lens, lambda: torch.tensor(_query_lens(step), dtype=torch.int32)
        )
        common = {
            "query": query,
            "key": key,
            "value": value,
            "seq_len": lengths,
            "num_heads": query.shape[1],
            "num_kv_heads": key.shape[1],
            "scale_value": scale,
            "out": out,
        }
        if not is_causal:
            torch_npu._npu_flash_attention_unpad(**common)
        elif self._has_fixed_masks:
            torch_npu._npu_flash_attention_v3(**common, mask=self._flash_mask, mask_type=_FLASH_FIXED_MASK)
        else:
            mask = self.once_a_step("text mask", step.query_lens, lambda: self._mask_for_texts(step))
            torch_npu._npu_flash_attention(**common, mask=mask)
        return out[..., :size]

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        if routing.sigmoid or routing.groups > 1 or bias is not None or logits.dtype != self.dtype:
            return super().route(logits, routing, bias)
        parts = [
            torch_npu.npu_moe_gating_top_k_softmax(rows, k=routing.top_k)
            for rows in logits.contiguous().split(_MAX_ROUTED_ROWS)
        ]
        weights = join([part[0] for part in parts])
        if routing.normalise:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights if routing.scale == 1 else weights * routing.scale, join([part[1] for part in parts])

    def experts(self, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        held, total = experts.held, experts.total
        # On this chip routing ignores a range of experts. So they are renumbered, with those held here first.
        if held.start:
            ids = (ids + (total - held.start)) % total
        # It also gives int32 prefix sums in place of counts.
        rows, places, ends, _ = init_routing(x, ids, range(total), total)
        ends = ends[: len(held)].long()
        projected = self.grouped_linear(rows, ends, experts.gate_up, experts.gate_up_bias)
        hidden = self.activation_of(experts)(projected)
        outputs = self.grouped_linear(hidden, ends, experts.down, experts.down_bias)
        if x.shape[1] not in _COMBINED_WIDTHS:
            return gather_and_weigh(outputs, places, weights, ids < len(held))
        if len(held) < total:
            # The combining kernel does not read the row of a weight of zero, which is unwritten.
            weights = self.zero_unless(ids < len(held), weights)
        combined: Tensor = torch_npu.npu_moe_token_unpermute(outputs, places, weights)
        return combined

    def _prepare(self, step: Step, shape: CacheShape) -> _Prefill:
        query_lens = _query_lens(step)
        # A graph is captured on padding, which has nothing cached either.
        nothing_cached = query_lens == step.host_context_lens and not step.depth
        mask = self._mask(step, shape, nothing_cached)
        return _Prefill(torch.tensor(query_lens, dtype=torch.int32), nothing_cached, mask)

    def _mask(self, step: Step, shape: CacheShape, nothing_cached: bool) -> Tensor:
        if self._has_fixed_masks:
            return self._flash_mask if nothing_cached else self._splitfuse_mask
        # Older stacks take a row per query. Sized by this step, a mask never reaches `max_model_len` squared.
        longest = max(step.host_context_lens)
        columns = torch.arange(longest + -longest % shape.block_size, dtype=torch.int32, device=self.device)
        rows = columns if nothing_cached else step.positions
        return _tiled_mask(columns > rows[:, None])

    def _mask_for_texts(self, step: TextStep) -> Tensor:
        longest = max(_query_lens(step))
        columns = torch.arange(longest + -longest % TILE, dtype=torch.int32, device=self.device)
        return _tiled_mask(columns > columns[:, None])


def _query_lens(step: Step | TextStep) -> tuple[int, ...]:
    return tuple(end - begin for begin, end in pairwise((0, *step.host_query_ends)))


def _in_window(step: Step, shape: CacheShape) -> dict[str, Tensor]:
    """The arguments that make the chunked-prefill call attend within a sliding window.

    No paged call of this chip takes a window, and only this one takes a mask with a row for each query. It
    reads every block of its table, so it gets only those in the window.
    """
    query_lens = _query_lens(step)
    table, skipped_tokens = blocks_in_window(
        step.block_table, step.context_lens - step.query_lens, max(query_lens), step.window, shape.block_size
    )
    skipped_by_token = [
        run.of_sequences(skipped_tokens)[:, None].expand(-1, run.query_len).flatten()
        for run in equal_length_runs(step)
    ]
    query_positions = step.positions - join(skipped_by_token)
    key_positions = torch.arange(table.shape[1] * shape.block_size, dtype=torch.int32, device=table.device)
    hidden = hidden_keys(key_positions, query_positions[:, None], step.window)
    return {
        "block_table": table,
        "context_lens": step.context_lens - skipped_tokens,
        "seq_len": torch.tensor(query_lens, dtype=torch.int32),
        # ATB tiles a plain mask by itself, which a graph can hold. The mask is finite because it may hide a
        # whole block from a query, and the kernel's running softmax would turn infinities into NaN.
        "mask": _additive(hidden, _SPLITFUSE_HIDDEN)[None],
    }


def _by_token(step: Step) -> dict[str, Tensor]:
    """The tables of a step with drafts, as if each token were a sequence that decodes."""
    table = step.block_table[:, None].expand(-1, 1 + step.depth, -1)
    return {"block_table": table.contiguous().flatten(0, 1), "context_lens": step.positions + 1}


def _cache_layout(shape: CacheShape) -> tuple[int, ...]:
    return shape.blocks, shape.kv_heads * shape.head_size // TILE, shape.block_size, TILE


def _to_nz(weight: PackedWeight) -> PackedWeight:
    # The NZ matmul fails on a matrix with one row or column.
    if min(weight.data.shape) == 1:
        return weight
    return replace(weight, data=to_nz(weight.data))


def _additive(future: Tensor, hidden: float) -> Tensor:
    return torch.zeros_like(future, dtype=torch.float16).masked_fill(future, hidden)


def _tiled_mask(future: Tensor) -> Tensor:
    """A [rows, columns] mask as [1, columns / 16, rows padded to 16, 16], in the NZ format."""
    padded = F.pad(_additive(future, -torch.inf), (0, 0, 0, -len(future) % TILE))
    tiles = padded.view(1, len(padded), -1, TILE).transpose(1, 2).contiguous()
    return to_nz(tiles)
