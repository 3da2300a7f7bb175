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
    # What each overridden operator runs on.
    calls: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # What it needs beside those for int8 weights.
    int8_calls: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # The calls that an operator can do without, at some cost in speed. `fallback_operators` may name them.
    optional_calls: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    avoided_calls: ClassVar[frozenset[str]] = frozenset()
    # Methods that agree on a layout of their own, and so fall back together.
    shared_layouts: ClassVar[tuple[frozenset[str], ...]] = ()

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self._of_this_step: dict[Hashable, tuple[Tensor | None, Any]] = {}

    # Loading. Arguments are host tensors, and weights are int8 or already have `self.dtype`.

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Device memory that lasts as long as the engine."""

    @abstractmethod
    def place(self, constant: Tensor) -> Tensor:
        """Moves a norm weight, bias or rotary table to the device, in the activations' dtype."""

    @abstractmethod
    def place_exact(self, constant: Tensor) -> Tensor:
        """The same for a constant that must stay float32."""

    @abstractmethod
    def place_integers(self, constant: Tensor) -> Tensor: ...

    @abstractmethod
    def pack_linear(self, weight: Matrix, bias: Tensor | None) -> Linear: ...

    @abstractmethod
    def pack_embedding(self, weight: Matrix) -> PackedWeight: ...

    @abstractmethod
    def pack_tied_head(self, embedding: PackedWeight) -> Linear:
        """The embedding as a linear layer, without a copy where one layout serves both."""

    @abstractmethod
    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        """Either all of them are int8, or none."""

    @abstractmethod
    def pack_heads(self, matrices: Iterable[Tensor], count: int) -> PackedWeight: ...

    @abstractmethod
    def allocate_kv(self, shape: CacheShape) -> KvCache: ...

    @abstractmethod
    def allocate_state(self, shape: StateShape) -> RecurrentState: ...

    @abstractmethod
    def allocate_rows(self, *shape: int) -> Tensor:
        """For activations that outlast a step."""

    @abstractmethod
    def clear_state(self, state: RecurrentState, slot: int) -> None:
        """Before the step in which a sequence starts."""

    @abstractmethod
    def clear_kv(self, cache: KvCache, slots: Tensor) -> None: ...

    # The model.

    def check_step(self, step: Step, cache: CacheShape) -> None:  # noqa: B027
        """Runs on the host before each step, for kernels that do not check their own indices."""

    def begin_step(self) -> None:
        """Must run whenever a step's input buffers have been refilled."""
        if not torch.compiler.is_compiling():
            self._of_this_step.clear()

    def once_a_step(self, purpose: Hashable, source: Tensor | None, make: Callable[[], _Made]) -> _Made:
        """What `make` derives from `source`, an input of the step. The first layer computes it for all."""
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
        """In one kernel, which also broadcasts `x`. `masked_fill` would copy it first."""

    @abstractmethod
    def embed(self, token_ids: Tensor, embedding: PackedWeight, scale: float = 1) -> Tensor: ...

    @abstractmethod
    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor: ...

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
    def swiglu(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def gate(self, x: Tensor, gate: Tensor, silu: bool) -> Tensor:
        """[T, width] times the sigmoid, or the SiLU, of a gate of [T, width] or [T, 1]."""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def rotary(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        """Rotates the first R features of [T, H, D] heads, half-split style. May overwrite its inputs.

        `cos_sin` is [positions, R]: the cosines, then the sines.
        """

    @abstractmethod
    def write_kv(self, key: Tensor, value: Tensor, cache: KvCache, slots: Tensor) -> None: ...

    @abstractmethod
    def read_kv(self, cache: KvCache, block_table: Tensor) -> tuple[Tensor, Tensor]:
        """The blocks of a [B, width] table as keys and values of shape [B, width * block_size, H, D]."""

    @abstractmethod
    def paged_attention(
        self, query: Tensor, key: Tensor, value: Tensor, cache: KvCache, step: Step, scale: float
    ) -> Tensor:
        """Causal attention of [T, H, D] queries, within `step.window` if that is set.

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
        """The same over a latent cache. The queries absorb the keys' projection, so no key is expanded."""

    @abstractmethod
    def causal_conv1d(self, x: Tensor, weight: Tensor, window: Tensor, step: Step) -> Tensor:
        """SiLU of a depthwise convolution of [T, channels] with [taps, channels]. Advances the window."""

    @abstractmethod
    def gated_delta_rule(self, heads: DeltaHeads, decay: Decay, matrices: Tensor, step: Step) -> Tensor:
        """The [T, value heads, D] outputs. Advances the matrices."""

    @abstractmethod
    def write_rows(self, table: Tensor, rows: Tensor, values: Tensor) -> None: ...

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each token's weights and distinct int32 experts, both [T, top_k]. The bias only selects.

        The weights are float32, or have the dtype of the logits.
        """

    @abstractmethod
    def experts(self, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        """The weighted sum of each token's experts. Those that this rank does not hold add nothing."""

    # Bookkeeping. These are plain PyTorch on every device.

    @abstractmethod
    def tally(self, counts: Tensor, ids: Tensor) -> None:
        """Adds one to the float32 count of each id."""

    @abstractmethod
    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """[T, width] tensors side by side, in new memory."""

    @abstractmethod
    def likeliest(self, logits: Tensor, token_ids: Tensor | None) -> Tensor:
        """Each row's best token. `token_ids` names the columns of a reduced vocabulary."""

    @abstractmethod
    def accept(self, token_ids: Tensor, sampled: Tensor, depth: int) -> Tensor:
        """Keeps a row's sampled token if every draft up to that row is what was sampled before it."""

    @abstractmethod
    def fill_in(self, token_ids: Tensor, sampled: Tensor) -> Tensor:
        """Puts the token of sampled row r, or any valid one if it has none, where -1 - r stands."""

    # Sampling.

    @abstractmethod
    def top_k_top_p(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Sets float32 [B, V] logits to -inf outside the top k, then outside the top p of what is left."""

    @abstractmethod
    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Chooses [B] int32 tokens, or NO_TOKEN, and appends them to the history. Leaves `logits` as is."""

    @abstractmethod
    def report(self, logits: Tensor, tokens: Tensor, batch: SamplingBatch) -> Tensor:
        """The step's result, in the columns that step.py names. Those not asked for may hold anything."""
