"""The bytes that a loaded model reads, and the arithmetic that it needs.

The bytes are those of the tensors that the model holds, so they include scales and follow any format.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.layers.delta_net import DeltaNetSpec
from npu_runtime.models.decoder import Decoder, DecoderLayer
from npu_runtime.models.spec import LayerSpec
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.moe.strategies import Dispatcher
from npu_runtime.platforms.cpu.library import Kernels
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.operands import Experts, PackedWeight
from npu_runtime.platforms.operators import Operators

_Part = TypeVar("_Part")
Matmul = Linear | Experts
# Layers refer to these, but their tensors are not weights.
_SHARED = (Operators, Kernels, Group, Dispatcher)


def find_parts(root: object, kinds: tuple[type[_Part], ...]) -> Iterator[_Part]:
    """Yields the objects of these kinds that `root` holds, in the order in which they were loaded."""
    if isinstance(root, kinds):
        yield root
    elif isinstance(root, list | tuple):
        for item in root:
            yield from find_parts(item, kinds)
    elif type(root).__module__.startswith("npu_runtime.") and not isinstance(root, _SHARED):
        yield from find_parts(list(getattr(root, "__dict__", {}).values()), kinds)


def find_matmuls(root: object) -> list[Matmul]:
    kinds: tuple[type[Matmul], ...] = (Linear, Experts)
    return list(find_parts(root, kinds))


def held_bytes(root: object) -> int:
    """Memory that is held twice counts once, such as a tied embedding, or scales inside packed data."""
    spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes) for each in find_parts(root, (Tensor,)))
    total = 0
    counted_until = 0
    for start, end in spans:
        total += max(end - max(start, counted_until), 0)
        counted_until = max(counted_until, end)
    return total


@dataclass(frozen=True)
class ModelWork:
    model: Decoder

    @property
    def top_k(self) -> int:
        moe = self.model.spec.find(MoeSpec)
        return moe.routing.top_k if moe else 0

    def weight_bytes(self) -> int:
        return held_bytes(self.model) - self.model.constants.cos_sin.nbytes

    def token_bytes(self) -> int:
        """The weights that one token reads: only its own experts, and the embedding only if it is tied."""
        total = self.weight_bytes()
        for experts in find_parts(self.model, (Experts,)):
            total -= held_bytes(experts) * (experts.total - self.top_k) // experts.total
        if self.model.embedding.table is not self.model.logits.linear.weight:
            total -= held_bytes(self.model.embedding)
        return total

    def row_operations(self, root: object) -> int:
        """The multiplications and additions of one row in the matmuls that `root` holds."""
        products = 0
        for matmul in find_matmuls(root):
            if isinstance(matmul, Experts):
                products += self.top_k * (_size(matmul.gate_up) + _size(matmul.down))
            else:
                products += _size(matmul.weight)
        return 2 * products

    def prefill_operations(self, tokens: int) -> int:
        """The last layer and the logit head count for one token, since only that token's logits are read."""
        *layers, last = find_parts(self.model, (DecoderLayer,))
        matmuls = tokens * self.row_operations(layers) + self.row_operations([last, self.model.logits])
        return matmuls + sum(2 * _mixer_products(layer, tokens) for layer in self.model.spec.layers[:-1])


def _size(weight: PackedWeight) -> int:
    return weight.out_features * weight.in_features


def _mixer_products(layer: LayerSpec, tokens: int) -> int:
    """The multiplications of a prompt's attention or delta rule, without the projections."""
    mixer = layer.mixer
    if isinstance(mixer, DeltaNetSpec):
        # Each token reads the state with its key, updates it, and reads it with its query.
        return 3 * tokens * mixer.value_heads * mixer.key_size * mixer.value_size
    pairs = sum(min(seen, layer.window or seen) for seen in range(1, tokens + 1))
    if isinstance(mixer, AttentionSpec):
        return pairs * mixer.heads * 2 * mixer.head_size
    return pairs * mixer.heads * (mixer.query_size + mixer.rope_size + mixer.value_size)
