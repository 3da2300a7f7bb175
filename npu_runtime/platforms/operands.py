"""What operators take beside tensors: packed weights, caches, and the rules of a router."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Size, Tensor


class StaticInput(NamedTuple):
    """From calibration: an input x becomes round(x / scale) + offset in int8."""

    scale: float
    offset: int


@dataclass(frozen=True)
class Int8Matrix:
    """On the host: int8 [out_features, in_features] values, and a float32 scale for each output."""

    values: Tensor
    scales: Tensor
    # A platform may ignore it, and take its scales from each input.
    static_input: StaticInput | None = None

    @property
    def shape(self) -> Size:
        return self.values.shape


Matrix = Tensor | Int8Matrix


@dataclass(frozen=True)
class PackedWeight:
    """A [out_features, in_features] matrix, or a stack of them, in the layout of the platform."""

    data: Tensor
    out_features: int
    in_features: int
    scales: Tensor | None = None  # if the data is int8


@dataclass(frozen=True)
class Routing:
    """How a token's scores become its experts and their weights."""

    experts: int
    top_k: int
    sigmoid: bool = False  # or else softmax
    normalise: bool = True  # makes the chosen scores add up to one
    # Experts come only from the `top_groups` groups whose two best scores add up to the most.
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


@dataclass(frozen=True)
class Experts:
    """The gated MLPs that this rank holds, of a layer's `total`."""

    gate_up: PackedWeight
    down: PackedWeight
    held: range
    total: int


@dataclass(frozen=True)
class LatentProjections:
    """A matrix for each head, from its query to the cached latent, and from the latent to its value."""

    query: PackedWeight
    value: PackedWeight


class DeltaHeads(NamedTuple):
    """The delta rule's inputs. Each key head serves an equal run of value heads."""

    query: Tensor  # [T, key heads, key size], not yet normalised
    key: Tensor
    value: Tensor  # [T, value heads, value size]
    a: Tensor  # [T, value heads] sets the decay
    b: Tensor  # [T, value heads] its sigmoid is the strength of the update


@dataclass(frozen=True)
class Decay:
    """Each value head's state shrinks by exp(-rate * softplus(a + bias)) for each token. In float32."""

    rate: Tensor
    bias: Tensor
    negative_rate: Tensor = field(init=False)  # saves each step a kernel

    def __post_init__(self) -> None:
        object.__setattr__(self, "negative_rate", -self.rate)


@dataclass(frozen=True)
class CacheShape:
    blocks: int
    block_size: int
    kv_heads: int
    head_size: int
    # Above zero in a latent cache, whose "keys" are latents and whose "values" are rotated keys of this size.
    rope_size: int = 0


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values in the layout of the platform that allocated them."""

    keys: Tensor
    values: Tensor
    shape: CacheShape
    table: int = 0  # which of the step's block tables the layer reads

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes


@dataclass(frozen=True)
class StateShape:
    slots: int
    taps: int
    channels: int
    value_heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True)
class RecurrentState:
    """One Gated DeltaNet layer's memory. The first dimension of each tensor is the slot."""

    window: Tensor  # [slots, taps - 1, channels]: the convolution's last inputs
    matrices: Tensor  # in the platform's layout

    @property
    def nbytes(self) -> int:
        return self.window.nbytes + self.matrices.nbytes
