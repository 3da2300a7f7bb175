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

from npu_runtime.platforms.linear import Linear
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
from npu_runtime.step import SamplingBatch, Step

_Made = TypeVar("_Made")

# The names that `fallback_operators` takes and `doctor` lists. Each is a method of `Operators`, except
# "linear", which stands for the layers that `pack_linear` returns.
OPERATOR_NAMES = (
    "embed",
    "linear",
    "select_rows",
    "rms_norm",
    "add_rms_norm",
    "swiglu",
    "gate",
    "add",
    "rotary",
    "write_kv",
    "paged_attention",
    "latent_attention",
    "causal_conv1d",
    "gated_delta_rule",
    "route",
    "experts",
    "top_k_top_p",
    "sample",
    "report",
)


class Operators(ABC):
    # For each operator that the platform overrides, the kernels or vendor calls that it runs on.
    calls: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # The further calls that an operator needs for int8 weights.
    int8_calls: ClassVar[Mapping[str, tuple[str, ...]]] = {}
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

    # Loading. Arguments are host tensors, and weights are int8 or already have `self.dtype`.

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
    def pack_embedding(self, weight: Matrix) -> PackedWeight:
        """Lays a [V, width] table out for `embed`."""

    @abstractmethod
    def pack_tied_head(self, embedding: PackedWeight) -> Linear:
        """Makes a linear layer of the embedding. It shares the memory where one layout serves both."""

    @abstractmethod
    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        """Stacks one projection of `count` experts for `experts`. Either all are int8, or none is."""

    @abstractmethod
    def pack_heads(self, matrices: Iterable[Tensor], count: int) -> PackedWeight:
        """Stacks a matrix for each of `count` heads, for `latent_attention`."""

    @abstractmethod
    def allocate_kv(self, shape: CacheShape) -> KvCache:
        """Allocates one layer's zeroed KV cache, in the platform's layout."""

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
    def swiglu(self, x: Tensor) -> Tensor:
        """Multiplies the SiLU of the first half of [T, 2 * width] by its second half."""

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
        self, query: Tensor, key: Tensor, value: Tensor, cache: KvCache, step: Step, scale: float
    ) -> Tensor:
        """Computes causal attention of [T, H, D] queries, within `step.window` if that is set.

        The queries' own `key` and `value` are in the cache already.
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

    # Bookkeeping. Only `cpu` has kernels for these, and `fallback_operators` does not name them.

    @abstractmethod
    def tally(self, counts: Tensor, ids: Tensor) -> None:
        """Adds one to the float32 count of each id."""

    @abstractmethod
    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Copies [T, width] tensors side by side into new memory."""

    @abstractmethod
    def likeliest(self, logits: Tensor, token_ids: Tensor | None) -> Tensor:
        """Returns each row's best token. `token_ids` names the columns of a reduced vocabulary."""

    @abstractmethod
    def accept(self, token_ids: Tensor, sampled: Tensor, depth: int) -> Tensor:
        """Verifies drafts. Each sequence has 1 + `depth` rows in `token_ids` and in `sampled`.

        A row keeps its sampled token if every draft up to it equals the token sampled one row earlier.
        Any other row becomes REJECTED, or REJECTED_NO_TOKEN.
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
