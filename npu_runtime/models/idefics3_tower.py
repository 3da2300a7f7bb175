"""The vision tower of Idefics3 and SmolVLM: SigLIP on square tiles, and one projection of merged patches."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.images.formats import CHANNELS
from npu_runtime.images.settings import TowerInput
from npu_runtime.layers.weights import Weights
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.models.tower import Indices, LayerNorm, Merger, Places, Tower, place_indices
from npu_runtime.models.tower_spec import TowerNames, TowerSpec, check_channels, is_tanh_gelu

_ROOT = "model.vision_model"
_NAMES = TowerNames(
    patches=f"{_ROOT}.embeddings.patch_embedding",
    layers=f"{_ROOT}.encoder.layers",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    norms=("layer_norm1", "layer_norm2"),
    up="mlp.fc1",
    down="mlp.fc2",
)
_CONNECTOR = "model.connector.modality_projection.proj"


class Idefics3Tower(Tower):
    @classmethod
    def describe(cls, config: Any, decoder: DecoderSpec) -> TowerSpec:
        vision = config.vision
        check_channels(vision["num_channels"])
        edge = vision["image_size"]
        patch_size = vision["patch_size"]
        if edge % (patch_size * config.scale_factor):
            raise ConfigError(f"config.json: an 'image_size' of {edge} is no whole number of tokens")
        return TowerSpec(
            names=_NAMES,
            layers=vision["num_hidden_layers"],
            hidden_size=vision["hidden_size"],
            inner_size=vision["intermediate_size"],
            heads=vision["num_attention_heads"],
            epsilon=vision["layer_norm_eps"],
            has_tanh_gelu=is_tanh_gelu(vision["hidden_act"]),
            input=TowerInput(config.image_token_id, patch_size, config.scale_factor, edge),
            position_side=edge // patch_size,
            output_size=decoder.hidden_size,
        )

    @staticmethod
    def merger_parameters(spec: TowerSpec) -> int:
        return spec.merged_size * spec.output_size

    def _read_patch_weight(self, weights: Weights) -> Tensor:
        size = self.spec.input.patch_size
        return weights.tensor("weight", self.spec.hidden_size, CHANNELS, size, size).flatten(1)

    def _read_positions(self, weights: Weights) -> Tensor:
        name = f"{_ROOT}.embeddings.position_embedding.weight"
        return weights.tensor(name, self.spec.position_side**2, self.spec.hidden_size)

    def _load_mergers(self, weights: Weights) -> list[Merger]:
        spec = self.spec
        group = weights.groups.tensor
        norm = LayerNorm(weights.under(f"{_ROOT}.post_layernorm"), spec.hidden_size, spec.epsilon)
        own = group.share(spec.merged_size)
        projection = weights.partial_linear(_CONNECTOR, (spec.output_size, spec.merged_size), own)

        def merge(patches: Tensor) -> Tensor:
            return group.sum(projection(norm(patches).view(-1, spec.merged_size)[:, own.start : own.stop]))

        return [merge]

    def _embed_positions(self, places: Places) -> Tensor:
        entries = self._buckets[places.rows] * self.spec.position_side + self._buckets[places.columns]
        return self._ops.select_rows(self._positions, place_indices(self._ops, entries))

    @cached_property
    def _buckets(self) -> Indices:
        """The learned row or column for each of a tile's.

        transformers compares fractions in float32. Unless the side is a power of two, some then fall into
        the bucket before their own.
        """
        side = self.spec.position_side
        fractions = torch.arange(side, dtype=torch.float32) * (1 / torch.tensor(side))
        buckets: Indices = torch.bucketize(fractions, torch.arange(1 / side, 1, 1 / side), right=True).numpy()
        return buckets
