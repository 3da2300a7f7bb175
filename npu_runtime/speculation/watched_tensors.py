"""Finds the tensors of a head that its loader has left out. The drafts would be wrong without a sign."""

import re
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from npu_runtime.layers.weights import Part, TensorSource
from npu_runtime.platforms.operands import Int4Matrix, Int8Matrix

_IDLE_NAMES = re.compile(
    "|".join(
        [
            # Only training uses these.
            r"t2d|verifier_(norm|lm_head)\.weight",
            # These follow from config.json.
            r"(.*\.)?rotary_emb\.\w+",
            # Only a quantised cache has a use for these.
            r".*\.self_attn\.(k|v|kv|kv_cache)_scale",
        ]
    )
)
_EXPERT = re.compile(r"\bexperts\.\d+\.")


class WatchedTensors(TensorSource):
    def __init__(self, source: TensorSource) -> None:
        self.groups_may_differ = source.groups_may_differ
        self._source = source
        self._used: set[str] = set()
        self._idle_prefixes: tuple[str, ...] = ()

    def declare_idle(self, prefix: str) -> None:
        """For tensors that change no draft, although a head of this kind may store them."""
        self._idle_prefixes += (prefix,)

    def left_out(self, stored_names: Iterable[str]) -> list[str]:
        return sorted(name for name in stored_names if not (self._is_used(name) or self._is_idle(name)))

    def has(self, name: str) -> bool:
        return self._source.has(name)

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        self._note(name)
        return self._source.read(name, shape, part)

    def read_as(self, name: str, shape: tuple[int, ...], part: Part, dtype: torch.dtype) -> Tensor:
        self._note(name)
        return self._source.read_as(name, shape, part, dtype)

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        return self._source.stored_shape(name)

    def bits(self, name: str) -> int | None:
        return self._source.bits(name)

    def read_quantised(self, name: str, shape: tuple[int, ...], part: Part) -> Int8Matrix | Int4Matrix:
        self._note(name)
        return self._source.read_quantised(name, shape, part)

    def inputs_by_group(self, name: str, shape: tuple[int, ...], part: Part) -> Sequence[int]:
        return self._source.inputs_by_group(name, shape, part)

    def added_bias(self, module: str, shape: tuple[int, ...], rows: Sequence[int]) -> Tensor | None:
        bias = self._source.added_bias(module, shape, rows)
        if bias is not None:
            self._note(f"{module}.bias")
        return bias

    def _note(self, name: str) -> None:
        self._used.add(_of_any_expert(name))

    def _is_used(self, name: str) -> bool:
        name = _of_any_expert(name)
        module, _, kind = name.rpartition(".")
        if kind == "bias":
            return name in self._used
        # A quantised weight has its scales and codes beside it, or under its own name with a suffix.
        stems = (name, f"{module}.weight", f"{module}.module.weight")
        return not self._used.isdisjoint(stems) or any(name.startswith(f"{each}_") for each in self._used)

    def _is_idle(self, name: str) -> bool:
        if name.startswith(self._idle_prefixes) or _IDLE_NAMES.fullmatch(name):
            return True
        # Some quantisers store a bias of zeros for every projection.
        shape = self.stored_shape(name) if name.endswith(".bias") else None
        return shape is not None and not self._source.read(name, shape, ()).any()


def _of_any_expert(name: str) -> str:
    """A rank may read only some of the experts."""
    return _EXPERT.sub("experts.0.", name)
