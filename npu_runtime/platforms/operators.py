"""The operators that models are written in.

`pytorch/operators.py` implements all of them in plain PyTorch. A platform subclasses that, and overrides
what it has something faster for. Shapes: T tokens, B sequences, H heads, D head size, V vocabulary size.
Activations may be views whose rows are strided.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from npu_runtime.platforms.group import Group
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.lora import LoraShape, LoraSlots
from npu_runtime.platforms.operands import (
    CacheShape,
    Decay,
    DeltaHeads,
    Experts,
    KvCache,
    LatentProjections,
    Matrix,
    PackedWeight,
    RecurrentState,
    Routing,
    StateShape,
)
from npu_runtime.platforms.quantisers import quantise_int4, quantise_int8
from npu_runtime.step import SamplingBatch, Step, TextStep

_Made = TypeVar("_Made")

# Only vision towers, and the models that embed or score texts, use these.
POOLING_OPERATOR_NAMES = ("add_layer_norm", "gelu", "packed_attention", "mean_rows")
# The names that `fallback_operators` takes and `doctor` lists. Each is a method of `Operators`, except
# "linear", which stands for the layers that `pack_linear` returns.
OPERATOR_NAMES = (
    "embed",
    "linear",
    "add_lora",
    "select_rows",
    "rms_norm",
    "add_rms_norm",
    "rms_norm_across",
    "layer_norm",
    "swiglu",
    "gate",
    "add",
    "rotary",
    "write_kv",
    "paged_attention",
    "latent_attention",
    "choose_positions",
    "sparse_attention",
    "causal_conv1d",
    "gated_delta_rule",
    "route",
    "experts",
    "top_k_top_p",
    "sample",
    "report",
    *POOLING_OPERATOR_NAMES,
)


class Operators(ABC):
    # For each operator that the platform overrides, the kernels or vendor calls that it runs on.
    calls: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # The further calls that an operator needs for int8 weights.
    int8_calls: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # The same for 4-bit weights.
    int4_calls: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # The calls that an operator can do without, at some cost in speed. `fallback_operators` may name them.
    optional_calls: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # The optional calls that `fallback_operators` has named.
    avoided_calls: ClassVar[frozenset[str]] = frozenset()
    # Each set holds operators and methods that share a private memory layout, and so fall back together.
    shared_layouts: ClassVar[tuple[frozenset[str], ...]] = ()

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self._of_this_step: dict[Hashable, tuple[Tensor | None, Any]] = {}

    # Loading. Arguments are host tensors, and weights are quantised or already have `self.dtype`.

    def quantise(self, matrix: Tensor, bits: int) -> Matrix:
        """Quantises a float matrix of any dtype to 8 or 4 bits. Only `pack_` methods read the result."""
        return quantise_int8(matrix) if bits == 8 else quantise_int4(matrix)

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocates zeroed device memory that lasts as long as the engine."""

    @abstractmethod
    def place(self, constant: Tensor) -> Tensor:
        """Moves a norm weight, bias or rotary table to the device, in the activations' dtype."""

    @abstractmethod
    def place_exact(self, constant: Tensor) -> Tensor:
        """Moves a constant that must stay float32 to the device."""

    @abstractmethod
    def place_integers(self, constant: Tensor) -> Tensor:
        """Moves an integer constant to the device, in its own dtype."""

    @abstractmethod
    def pack_linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        """Makes a linear layer of an [out_features, in_features] weight, in the platform's layout."""

    @abstractmethod
    def pack_float32_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Makes a linear layer whose sums and outputs are float32, for a router that asks for that."""

    @abstractmethod
    def pack_embedding(self, weight: Matrix) -> PackedWeight:
        """Lays a [V, width] table out for `embed`."""

    @abstractmethod
    def pack_tied_head(self, embedding: PackedWeight) -> Linear:
        """Makes a linear layer of the embedding. It shares the memory where one layout serves both."""

    @abstractmethod
    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        """Stacks one projection of `count` experts for `experts`.

        All have one format. If that is int4, all have the same group size and equally many columns.
        """

    def place_expert_biases(self, biases: Tensor, stack: PackedWeight) -> Tensor:
        """Moves the [held, outputs] biases of this stack to the device, in the form that `experts` takes."""
        return self.place(biases)

    @abstractmethod
    def pack_heads(self, matrices: Iterable[Tensor], count: int) -> PackedWeight:
        """Stacks a matrix for each of `count` heads, for `latent_attention`."""

    @abstractmethod
    def allocate_lora(self, shape: LoraShape) -> LoraSlots:
        """Allocates one linear layer's empty slots for adapters, in the platform's layout."""

    @abstractmethod
    def allocate_kv(self, shape: CacheShape) -> KvCache:
        """Allocates one layer's zeroed KV cache, in the platform's layout."""

    @abstractmethod
    def allocate_index_keys(self, shape: CacheShape) -> Tensor:
        """Allocates an indexer's zeroed keys, which have one head, in the platform's layout."""

    @abstractmethod
    def allocate_state(self, shape: StateShape) -> RecurrentState:
        """Allocates one layer's zeroed recurrent state for all slots."""

    @abstractmethod
    def allocate_rows(self, *shape: int) -> Tensor:
        """Allocates zeroed memory for activations that outlast a step."""

    @abstractmethod
    def clear_state(self, state: RecurrentState, rows: slice) -> None:
        """Zeroes the rows of a slot, before the step in which a sequence starts in it."""

    @abstractmethod
    def copy_state(self, state: RecurrentState, source: slice, target: slice) -> None:
        """Copies the rows of one slot to those of another, between two steps."""

    @abstractmethod
    def discard_blocks(self, cache: KvCache, blocks: slice) -> None:
        """For blocks whose memory goes to recurrent state or comes from it. They must then read as finite."""

    def discard_state(self, state: RecurrentState, slot: int) -> None:  # noqa: B027
        """For such a slot. It is cleared or overwritten before it is read again."""

    @abstractmethod
    def clear_kv(self, cache: KvCache, slots: Tensor) -> None:
        """Zeroes the keys and values in these cache slots."""

    # The model.

    def check_step(self, step: Step, cache: CacheShape) -> None:  # noqa: B027
        """Checks a step's indices on the host, for kernels that do not check them themselves."""

    def begin_step(self) -> None:
        """Forgets the results of `once_a_step`. Call it whenever the input buffers have been refilled."""
        if not torch.compiler.is_compiling():
            self._of_this_step.clear()

    def once_a_step(self, purpose: Hashable, source: Tensor | None, make: Callable[[], _Made]) -> _Made:
        """Returns what `make` derives from `source`, an input of the step. Only the first layer runs it."""
        if torch.compiler.is_compiling():
            # A compiler merges the repeated work by itself.
            return make()
        key = (purpose, id(source))
        if key not in self._of_this_step:
            # Holding the source keeps its id from being reused.
            self._of_this_step[key] = (source, make())
        made: _Made = self._of_this_step[key][1]
        return made

    @abstractmethod
    def zero_unless(self, kept: Tensor, x: Tensor) -> Tensor:
        """Returns `x` where `kept` is set, and zero elsewhere. One kernel does that and broadcasts both."""

    @abstractmethod
    def embed(self, token_ids: Tensor, embedding: PackedWeight, scale: float = 1) -> Tensor:
        """Looks up each token's row of the embedding, and multiplies it by `scale`."""

    @abstractmethod
    def add_lora(self, out: Tensor, x: Tensor, lora: LoraSlots, slots: Tensor) -> Tensor:
        """Adds the update of each row's adapter to `out`, a linear layer's result for `x`. May overwrite it.

        No other slot affects a row, and a row with NO_ADAPTER keeps its values.
        """

    @abstractmethod
    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Copies these rows of [T, width]."""

    @abstractmethod
    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        """Cuts the second dimension of a fused projection's output. The parts may be views."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Normalises the last dimension of [T, width] or [T, H, D]."""

    @abstractmethod
    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """Returns the norm of `x + residual`, and that sum. May overwrite `residual`."""

    @abstractmethod
    def rms_norm_across(
        self, parts: Sequence[Tensor], weights: Sequence[Tensor], epsilon: float, group: Group
    ) -> list[Tensor]:
        """Normalises each [T, width] part by the mean of its mean squares on all ranks, in one collective."""

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        """Gives each row of [T, width] a mean of zero and a variance of one, and then its weight and bias."""

    @abstractmethod
    def swiglu(self, x: Tensor) -> Tensor:
        """Multiplies the SiLU of the first half of [T, 2 * width] by its second half."""

    def linear_swiglu(self, x: Tensor, gate_up: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies `swiglu` to a linear layer's outputs. A platform may do both in one kernel."""
        return self.swiglu(gate_up(x))

    @abstractmethod
    def gate(self, x: Tensor, gate: Tensor, silu: bool) -> Tensor:
        """Multiplies [T, width] by the sigmoid, or the SiLU, of a gate of [T, width] or [T, 1]."""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """Adds two tensors of the same shape. It does not broadcast."""

    @abstractmethod
    def rotary(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        """Rotates the first R features of [T, H, D] heads, half-split style. May overwrite its inputs.

        `cos_sin` is [positions, R]: the cosines, then the sines.
        """

    @abstractmethod
    def write_kv(self, key: Tensor, value: Tensor, cache: KvCache, slots: Tensor) -> None:
        """Stores each token's [H, D] key and value in its cache slot."""

    @abstractmethod
    def read_kv(self, cache: KvCache, block_table: Tensor) -> tuple[Tensor, Tensor]:
        """Reads the blocks of a [B, width] table as keys and values of [B, width * block_size, H, D]."""

    @abstractmethod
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
        """Computes causal attention of [T, H, D] queries, within `step.window` if that is set.

        The queries' own `key` and `value` are in the cache already. `sinks` is [H], from `place`: one more
        score for each head, not multiplied by `scale`, which takes its share of the softmax and has no value.
        """

    @abstractmethod
    def latent_attention(
        self,
        query: Tensor,
        query_rope: Tensor,
        up: LatentProjections,
        cache: KvCache,
        step: Step,
        scale: float,
    ) -> Tensor:
        """Computes causal attention over a latent cache.

        The queries absorb the keys' projection, so no cached latent is ever expanded to a key.
        """

    @abstractmethod
    def write_index_keys(self, keys: Tensor, cache: KvCache, slots: Tensor) -> None:
        """Stores each token's [1, D] key of the indexer in its cache slot."""

    @abstractmethod
    def choose_positions(
        self, query: Tensor, weights: Tensor, cache: KvCache, step: Step, count: int
    ) -> Tensor:
        """Returns the int32 [T, count] best positions up to each query's own, and then NO_POSITION.

        A position's score is the sum over the [T, H, D] query's heads of relu(head . index key), each times
        its entry in the [T, H] `weights`. Their order is the platform's own. No key after a query affects it,
        even if that key is NaN.
        """

    @abstractmethod
    def sparse_attention(
        self,
        query: Tensor,
        query_rope: Tensor,
        up: LatentProjections,
        chosen: Tensor,
        cache: KvCache,
        step: Step,
        scale: float,
    ) -> Tensor:
        """As `latent_attention`, over the positions that `choose_positions` gave in this layer or another.

        A query has at least one position, none after its own, and NO_POSITION only at the end.
        """

    @abstractmethod
    def causal_conv1d(self, x: Tensor, weight: Tensor, window: Tensor, step: Step) -> Tensor:
        """Returns the SiLU of a depthwise convolution of [T, channels] with a [taps, channels] weight.

        `window` holds each sequence's last inputs, and is updated in place.
        """

    @abstractmethod
    def gated_delta_rule(self, heads: DeltaHeads, decay: Decay, matrices: Tensor, step: Step) -> Tensor:
        """Returns the [T, value heads, D] outputs, and updates each sequence's state in `matrices`."""

    @abstractmethod
    def write_rows(self, table: Tensor, rows: Tensor, values: Tensor) -> None:
        """Sets `table[rows]` to `values`."""

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns each token's weights and its distinct int32 expert ids, both [T, top_k].

        The bias changes which experts are chosen, but not their weights. The weights are float32, or have
        the dtype of the logits.
        """

    @abstractmethod
    def experts(self, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        """Returns the weighted sum of each token's experts. Experts on other ranks add nothing."""

    # Pooling models and vision towers.

    @abstractmethod
    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Tensor:
        """Returns the `layer_norm` of `x + residual`."""

    @abstractmethod
    def gelu(self, x: Tensor, with_tanh: bool = False) -> Tensor:
        """Applies the GELU to [T, width]: the exact one, or its approximation with tanh."""

    def linear_gelu(self, x: Tensor, linear: Callable[[Tensor], Tensor], with_tanh: bool = False) -> Tensor:
        """Applies `gelu` to a linear layer's outputs. A platform may do both in one kernel."""
        return self.gelu(linear(x), with_tanh)

    @abstractmethod
    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, step: TextStep, scale: float, is_causal: bool
    ) -> Tensor:
        """Computes the attention of [T, H, D] queries to the keys of their own text.

        No other text affects the result, even if it holds NaN.
        """

    @abstractmethod
    def mean_rows(self, x: Tensor, step: TextStep) -> Tensor:
        """Averages each text's rows of [T, width], with float32 sums."""

    # These two run once for each patch, in PyTorch on every platform, and never in a graph.

    @abstractmethod
    def normalise_pixels(self, pixels: Tensor, scales: Tensor, shifts: Tensor, dtype: torch.dtype) -> Tensor:
        """Moves [T, width] bytes to the device, and scales and shifts each column in float32."""

    @abstractmethod
    def blend_rows(self, table: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
        """Sums the [T, N] `rows` of the table, each times its float32 share."""

    # Bookkeeping. Only `cpu` has kernels for these, and `fallback_operators` does not name them.

    @abstractmethod
    def tally(self, counts: Tensor, ids: Tensor) -> None:
        """Adds one to the float32 count of each id."""

    @abstractmethod
    def copy_rows(self, target: Tensor, x: Tensor) -> None:
        """Copies [T, width] into a view of memory from `allocate_rows`."""

    @abstractmethod
    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Copies [T, width] tensors side by side into new memory."""

    @abstractmethod
    def likeliest(self, logits: Tensor, token_ids: Tensor | None) -> Tensor:
        """Returns each row's best token. `token_ids` names the columns of a reduced vocabulary."""

    @abstractmethod
    def guess(self, logits: Tensor, token_ids: Tensor | None) -> Tensor:
        """Returns float32 [T, 2]: each row's token as `likeliest` finds it, and its probability."""

    @abstractmethod
    def accept(self, token_ids: Tensor, sampled: Tensor, depth: int) -> Tensor:
        """Verifies drafts. Each sequence has 1 + `depth` rows in `token_ids` and in `sampled`.

        A row keeps its sampled token if every draft up to it equals the token sampled one row earlier.
        Any other row becomes REJECTED, or REJECTED_NO_TOKEN. `sampled` may go on with the tokens of
        sequences that have no drafts, and those are kept.
        """

    @abstractmethod
    def fill_in(self, token_ids: Tensor, sampled: Tensor) -> Tensor:
        """Replaces each placeholder -1 - r in `token_ids` by `sampled[r]`, or by 0 if that is no token."""

    # Sampling.

    @abstractmethod
    def top_k_top_p(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Sets float32 [B, V] logits to -inf outside the top k, then outside the top p of what is left."""

    @abstractmethod
    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Chooses [B] int32 tokens, or NO_TOKEN, and appends them to the history. Leaves `logits` as is."""

    @abstractmethod
    def report(self, logits: Tensor, tokens: Tensor, batch: SamplingBatch) -> Tensor:
        """Returns the step's result, in the columns that step.py names. Unwanted ones may hold anything."""
