"""The vision tower of Qwen3-VL and Qwen3.5, which takes an image of any size as one tile."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.images.formats import CHANNELS
from npu_runtime.images.settings import TowerInput
from npu_runtime.layers.weights import Outputs, Weights
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.models.tower import Indices, LayerNorm, Merger, Places, Tower, place_indices
from npu_runtime.models.tower_spec import TowerNames, TowerSpec, check_channels, is_tanh_gelu
from npu_runtime.validation import quote

_ROOT = "model.visual"
_NAMES = TowerNames(
    patches=f"{_ROOT}.patch_embed.proj",
    layers=f"{_ROOT}.blocks",
    qkv=("attn.qkv",),
    output="attn.proj",
    norms=("norm1", "norm2"),
    up="mlp.linear_fc1",
    down="mlp.linear_fc2",
)
_EPSILON = 1e-6
_USUAL_THETA = 10000.0


class _Merger:
    def __init__(self, weights: Weights, spec: TowerSpec, norms_whole_tokens: bool) -> None:
        self._ops = weights.ops
        self._group = weights.groups.tensor
        self._width = spec.merged_size
        self._normed_width = spec.merged_size if norms_whole_tokens else spec.hidden_size
        self._norm = LayerNorm(weights.under("norm"), self._normed_width, spec.epsilon)
        own = self._group.share(self._width)
        self._up = weights.linear([Outputs("linear_fc1", self._width, own)], self._width, bias=True)
        self._down = weights.partial_linear("linear_fc2", (spec.output_size, self._width), own, bias=True)

    def __call__(self, patches: Tensor) -> Tensor:
        tokens = self._norm(patches.view(-1, self._normed_width)).view(-1, self._width)
        return self._group.sum(self._down(self._ops.linear_gelu(tokens, self._up)))


class QwenTower(Tower):
    """Qwen3-VL's. It also hands the outputs of some earlier layers to the decoder."""

    usual_mrope_section = (24, 20, 20)
    has_deepstack = True

    @classmethod
    def describe(cls, config: Any, decoder: DecoderSpec) -> TowerSpec:
        vision = config.vision
        check_channels(vision["in_channels"])
        if vision["out_hidden_size"] != decoder.hidden_size:
            raise ConfigError(
                f"config.json: the vision tower's 'out_hidden_size' is {vision['out_hidden_size']}, but the "
                f"text model's width is {decoder.hidden_size}"
            )
        deepstack = tuple(vision.get("deepstack_visual_indexes") or ())
        if deepstack and not cls.has_deepstack:
            raise ConfigError("config.json has 'deepstack_visual_indexes', which this architecture lacks")
        if list(deepstack) != [index for index in range(vision["depth"]) if index in deepstack]:
            raise ConfigError(
                "config.json: 'deepstack_visual_indexes' must list layers of the tower in order"
            )
        rope = vision.get("rope_parameters") or {}
        if rope.get("rope_type", "axial") not in ("axial", "default"):
            raise ConfigError(f"the vision tower's RoPE type {quote(rope['rope_type'])} is not supported")
        side = math.isqrt(vision["num_position_embeddings"])
        return TowerSpec(
            names=_NAMES,
            layers=vision["depth"],
            hidden_size=vision["hidden_size"],
            inner_size=vision["intermediate_size"],
            heads=vision["num_heads"],
            epsilon=_EPSILON,
            has_tanh_gelu=is_tanh_gelu(vision["hidden_act"]),
            input=TowerInput(config.image_token_id, vision["patch_size"], vision["spatial_merge_size"], 0),
            position_side=side,
            output_size=decoder.hidden_size,
            frames=vision["temporal_patch_size"],
            rope_theta=rope.get("rope_theta") or _USUAL_THETA,
            deepstack=deepstack,
            mrope_section=cls._mrope_section(decoder),
        )

    @staticmethod
    def merger_parameters(spec: TowerSpec) -> int:
        return spec.merged_size * (spec.merged_size + spec.output_size)

    @classmethod
    def _mrope_section(cls, decoder: DecoderSpec) -> tuple[int, ...]:
        if decoder.rope.get("mrope_interleaved") is False:
            raise ConfigError(
                "config.json has 'mrope_interleaved': false, but this model interleaves its axes"
            )
        section = tuple(decoder.rope.get("mrope_section") or cls.usual_mrope_section)
        if len(section) != 3 or not all(isinstance(pairs, int) and pairs >= 0 for pairs in section):
            raise ConfigError(f"config.json: 'mrope_section' must be three counts, not {quote(section)}")
        return section

    def _read_patch_weight(self, weights: Weights) -> Tensor:
        spec = self.spec
        size = spec.input.patch_size
        stored = weights.tensor("weight", spec.hidden_size, CHANNELS, spec.frames, size, size)
        return stored.transpose(1, 2).flatten(1)

    def _read_positions(self, weights: Weights) -> Tensor:
        return weights.tensor(f"{_ROOT}.pos_embed.weight", self.spec.position_side**2, self.spec.hidden_size)

    def _load_mergers(self, weights: Weights) -> list[Merger]:
        mergers: list[Merger] = [
            _Merger(weights.under(f"{_ROOT}.merger"), self.spec, norms_whole_tokens=False)
        ]
        for level in range(len(self.spec.deepstack)):
            own = weights.under(f"{_ROOT}.deepstack_merger_list.{level}")
            mergers.append(_Merger(own, self.spec, norms_whole_tokens=True))
        return mergers

    def _embed_positions(self, places: Places) -> Tensor:
        """The learned square is stretched over the image, so each patch lies between four of its entries."""
        ops = self._ops
        side = self.spec.position_side
        rows, row_shares = _neighbours(places.rows, places.height, side)
        columns, column_shares = _neighbours(places.columns, places.width, side)
        corners = (rows[:, :, None] * side + columns[:, None]).reshape(-1, 4)
        shares = (row_shares[:, :, None] * column_shares[:, None]).reshape(-1, 4)
        placed_shares = ops.place_exact(torch.from_numpy(shares))
        return ops.blend_rows(self._positions, place_indices(ops, corners), placed_shares)

    def _rotary_table(self, places: Places) -> Tensor:
        """Half of a head's pairs turn with the row, and the others with the column."""
        pairs = self.spec.head_size // 4
        frequencies = (self.spec.rope_theta ** -(np.arange(pairs) / pairs)).astype(np.float32)
        angles = np.arange(max(places.height, places.width), dtype=np.float32)[:, None] * frequencies
        axes = (places.rows, places.columns)
        parts = [table[axis] for table in (np.cos(angles), np.sin(angles)) for axis in axes]
        return torch.from_numpy(np.concatenate(parts, axis=1))


class Qwen35Tower(QwenTower):
    usual_mrope_section = (11, 11, 10)
    has_deepstack = False


def _neighbours(places: Indices, count: int, side: int) -> tuple[Indices, NDArray[np.float32]]:
    """For each of `count` places along an edge: the two entries of `side` around it, and their shares."""
    exact = places * (side - 1) / max(count - 1, 1)
    before = exact.astype(np.int64)
    after_share = exact - before
    entries = np.stack([before, np.minimum(before + 1, side - 1)], axis=1)
    return entries, np.stack([1 - after_share, after_share], axis=1).astype(np.float32)
