"""What operators take beside tensors: packed weights, caches, and the rules of a router."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Size, Tensor

# Fills a query's chosen positions where its context is shorter than their number.
NO_POSITION = -1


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
    # False in W8A16, whose inputs stay floats.
    int8_inputs: bool = True

    @property
    def shape(self) -> Size:
        return self.values.shape


@dataclass(frozen=True)
class Int4Matrix:
    """On the host: a weight is (value - zero point) * scale, with a zero point and a scale for each group.

    A group is `group_size` neighbouring columns of one output. The last group may be shorter.
    """

    values: Tensor  # uint8 [out_features, columns], from 0 to 15
    scales: Tensor  # float32 [out_features, groups]; a checkpoint's may be zero or negative
    zero_points: Tensor | None  # uint8 [out_features, groups], from 0 to 16; None if all are 8
    group_size: int  # a multiple of 32
    in_features: int
    # int32 [columns]: the input that each column multiplies. None if column i multiplies input i.
    # A column that only pads its group names any input, and its values equal the zero point.
    order: Tensor | None = None
    # Whether the checkpoint's scheme is W4A8, which quantises each token's inputs to int8. Else W4A16.
    int8_inputs: bool = False

    @property
    def shape(self) -> Size:
        return Size((len(self.values), self.in_features))


@dataclass(frozen=True)
class Mxfp4Matrix(Int4Matrix):
    """A weight is MXFP4_VALUES[value] * scale. Groups have 32 columns, and no zero points or order."""


# The 4-bit floats: a sign, two bits of exponent and one of mantissa.
MXFP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

Matrix = Tensor | Int8Matrix | Int4Matrix


@dataclass(frozen=True)
class PackedWeight:
    """A [out_features, in_features] matrix, or a stack of them, in the layout of the platform."""

    data: Tensor
    out_features: int
    in_features: int
    scales: Tensor | None = None  # if the data is quantised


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


class ClampedSwiglu(NamedTuple):
    """Gives g * sigmoid(alpha * g) * (u + 1), with g at most `limit` and u within ±`limit`."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class Experts:
    """The gated MLPs that this rank holds, of a layer's `total`."""

    gate_up: PackedWeight
    down: PackedWeight
    held: range
    total: int
    # Both or neither, from `place_expert_biases`. Where ranks slice an expert, all but one have zeros for
    # its down projection.
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    clamp: ClampedSwiglu | None = None  # None for plain SwiGLU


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
    int8: bool = False


class StaticScales(NamedTuple):
    """From calibration, for each feature of each KV head. They are on the device, in the activations' dtype.

    x is stored as round(x * factor) + zero point, and read back as (stored + offset) * scale.
    """

    factors: Tensor  # [H * D]
    zero_points: Tensor
    scales: Tensor  # [1, H * D]
    offsets: Tensor


class CacheCalibration(NamedTuple):
    keys: StaticScales
    values: StaticScales


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values in the layout of the platform that allocated them."""

    keys: Tensor
    values: Tensor
    shape: CacheShape
    table: int = 0  # which of the step's block tables the layer reads
    # In an int8 cache: the scale of each token's key, and of its value, for each KV head.
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    # A layer with static scales uses these in place of the two above.
    calibration: CacheCalibration | None = None
    # In a layer that has an indexer, from `allocate_index_keys`. They share the slots of the other keys.
    index_keys: Tensor | None = None

    @property
    def scales(self) -> list[Tensor]:
        return [tensor for tensor in (self.key_scales, self.value_scales) if tensor is not None]

    @property
    def scale_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.scales)

    @property
    def nbytes(self) -> int:
        index_bytes = 0 if self.index_keys is None else self.index_keys.nbytes
        return self.keys.nbytes + self.values.nbytes + self.scale_bytes + index_bytes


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
