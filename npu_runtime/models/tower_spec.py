"""A vision tower as config.json describes it."""

from dataclasses import dataclass
from typing import NamedTuple

from npu_runtime.errors import ConfigError
from npu_runtime.images.formats import CHANNELS
from npu_runtime.images.settings import TowerInput
from npu_runtime.validation import quote

# Whether each activation is the GELU that is approximated with tanh.
_ACTIVATIONS = {"gelu": False, "gelu_pytorch_tanh": True, "gelu_new": True}


class TowerNames(NamedTuple):
    patches: str  # from the checkpoint's root, like `layers`
    layers: str
    # These are within a layer. One name for the queries, keys and values stands for a fused matrix.
    qkv: tuple[str, ...]
    output: str
    norms: tuple[str, str]
    up: str
    down: str


@dataclass(frozen=True)
class TowerSpec:
    names: TowerNames
    layers: int
    hidden_size: int
    inner_size: int
    heads: int
    epsilon: float
    has_tanh_gelu: bool
    input: TowerInput
    position_side: int  # the learned positions are a square with this side
    output_size: int
    frames: int = 1  # a patch has this many, and an image fills them all
    rope_theta: float = 0  # of the rotation by row and column, if there is one
    # The output of each of these layers is added to the image's tokens, after one of the decoder's first.
    deepstack: tuple[int, ...] = ()
    # If the decoder's RoPE has three axes, the pairs of features that turn with time, row and column.
    mrope_section: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        sizes = (self.layers, self.hidden_size, self.inner_size, self.heads, self.position_side, self.frames)
        if not all(isinstance(size, int) and size > 0 for size in (*sizes, *self.input[1:3])):
            raise ConfigError("config.json: the sizes in 'vision_config' must be positive whole numbers")
        if self.hidden_size % (self.heads * (4 if self.rope_theta else 1)):
            raise ConfigError(
                f"config.json: the tower's width of {self.hidden_size} does not suit {self.heads} heads"
            )

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads

    @property
    def patch_features(self) -> int:
        return CHANNELS * self.input.patch_size**2

    @property
    def patches_per_token(self) -> int:
        return self.input.merge_size**2

    @property
    def merged_size(self) -> int:
        return self.hidden_size * self.patches_per_token

    @property
    def layer_parameters(self) -> int:
        return self.hidden_size * (4 * self.hidden_size + 2 * self.inner_size)

    def ranks_sharing(self, ranks: int) -> int:
        """Where the heads do not divide, each rank holds and runs the whole tower."""
        return 1 if self.heads % ranks else ranks


def is_tanh_gelu(activation: str) -> bool:
    if activation not in _ACTIVATIONS:
        raise ConfigError(f"the vision tower's activation {quote(activation)} is not supported; only GELU is")
    return _ACTIVATIONS[activation]


def check_channels(channels: int) -> None:
    if channels != CHANNELS:
        raise ConfigError(f"the vision tower takes {channels} channels, but only RGB is supported")
