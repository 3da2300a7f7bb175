"""How each 4-bit format lays out the tensors of one projection. Nothing large is unpacked here."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.checkpoint.awq_gptq import Awq, Gptq
from npu_runtime.checkpoint.compressed_tensors import CompressedTensors
from npu_runtime.checkpoint.integer_scheme import GROUP_STEP, IntegerScheme, StoredFormat, whole_row_group
from npu_runtime.checkpoint.nibbles import IN_ORDER, Nibbles, PackedColumns, PackedRows, words_holding
from npu_runtime.checkpoint.stored_tensors import NO_VALUES, StoredTensors
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import take

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
_ONE_IN_EACH_PLACE = 0x11111111
_EIGHT_IN_EACH_PLACE = 0x88888888 - (1 << 32)


class StoredInt4(NamedTuple):
    """A whole [out_features, in_features] matrix, mostly as views of the checkpoint's files."""

    values: Nibbles
    scales: Tensor  # [out_features, groups]
    zero_points: Nibbles | None  # [out_features, groups]
    group_size: int


@dataclass(frozen=True)
class Projection:
    """The tensors of one matrix. Those of a stack have a first dimension more, of which `index` is taken."""

    files: StoredTensors
    scheme: IntegerScheme
    name: str  # of the weight in a float checkpoint
    shape: tuple[int, ...]
    index: int | None
    # The part that will be unpacked, so that little else is fetched.
    rows: range
    inputs: range

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def format(self) -> StoredFormat:
        candidates = (self.scheme.format_of_quantised(self.module), *self.scheme.formats)
        return next(each for each in candidates if each.bits == 4)

    def read(self) -> StoredInt4:
        if isinstance(self.scheme, Awq):
            return self._read_awq()
        if isinstance(self.scheme, Gptq):
            return self._read_gptq(self.scheme)
        if isinstance(self.scheme, CompressedTensors):
            return self._read_compressed_tensors()
        return self._read_modelslim()

    def groups_of_inputs(self) -> Tensor | None:
        """Returns the group of each input, if the checkpoint stores that. Activation order shuffles it."""
        name = next(filter(self.files.has, (f"{self.module}.g_idx", f"{self.name}_g_idx")), None)
        count = self._group_count()
        if name is None:
            if self.format.reordered and count > 1:
                raise ConfigError(f"{self.module} has no tensor g_idx, which its reordered groups need")
            return None
        groups = self._tensor(name, self.shape[-1]).long()
        # Without activation order, compressed-tensors may leave it at -1, and some GPTQ packers at 0.
        if (groups == -1).all() or not groups.any():
            return None
        if not 0 <= groups.min() <= groups.max() < count:
            raise ConfigError(f"tensor {name} names a group outside the {count} that its matrix has")
        return groups

    def _read_awq(self) -> StoredInt4:
        outputs, inputs = self.shape[-2:]
        groups = self._group_count()
        words = self._tensor(
            f"{self.module}.qweight", inputs, _words(outputs), dtype=torch.int32, needed=self.inputs
        )
        scales = self._tensor(f"{self.module}.scales", groups, outputs)
        zeros = self._tensor(f"{self.module}.qzeros", groups, _words(outputs), dtype=torch.int32)
        return StoredInt4(
            PackedRows(words.T, _AWQ_PLACES), scales.T, PackedRows(zeros.T, _AWQ_PLACES), self._group_size()
        )

    def _read_gptq(self, scheme: Gptq) -> StoredInt4:
        outputs, inputs = self.shape[-2:]
        groups = self._group_count()
        needed, _ = words_holding(self.inputs, per_word=8)
        words = self._tensor(
            f"{self.module}.qweight", _words(inputs), outputs, dtype=torch.int32, needed=needed
        )
        scales = self._tensor(f"{self.module}.scales", groups, outputs)
        zeros = self._tensor(f"{self.module}.qzeros", groups, _words(outputs), dtype=torch.int32)
        # Some symmetric checkpoints have the second layout without saying so. Their zero point is never 9.
        is_unshifted = self.format.symmetric and bool((zeros == _EIGHT_IN_EACH_PLACE).all())
        if scheme.layout == "gptq" and not is_unshifted:
            # The first layout stores each zero point minus one. GPTQModel subtracts from whole words, so a
            # zero point of 0 borrows from its neighbour, and only adding to whole words undoes that.
            zeros = zeros + _ONE_IN_EACH_PLACE
        return StoredInt4(PackedColumns(words.T), scales.T, PackedRows(zeros.T, IN_ORDER), self._group_size())

    def _read_compressed_tensors(self) -> StoredInt4:
        outputs, inputs = self.shape[-2:]
        groups = self._group_count()
        values: Nibbles
        if self.files.has(packed := f"{self.name}_packed"):
            words = self._tensor(packed, outputs, _words(inputs), dtype=torch.int32, needed=self.rows)
            values = PackedColumns(words)
        else:
            values = self._one_in_each_byte(self.name, outputs, inputs)
        name = f"{self.name}_zero_point"
        zero_points: Nibbles | None
        if self.format.symmetric and not self.files.has(name):
            zero_points = None
        elif self.files.stored(name, needed=NO_VALUES).dtype == torch.int32:
            zero_points = PackedRows(self._tensor(name, _words(outputs), groups), IN_ORDER)
        else:
            zero_points = self._one_in_each_byte(name, outputs, groups)
        scales = self._tensor(f"{self.name}_scale", outputs, groups, needed=self.rows)
        return StoredInt4(values, scales, zero_points, self._group_size())

    def _read_modelslim(self) -> StoredInt4:
        """`scale_bias` is not read. It is a sum of the weights, which one kind of matmul needs."""
        outputs, inputs = self.shape[-2:]
        if self.files.stored(self.name, needed=NO_VALUES).shape[-2:] == (outputs, inputs):
            values = self._one_in_each_byte(self.name, outputs, inputs)
        else:
            # Since version 1.0.0 of the format, two outputs share a byte.
            needed, _ = words_holding(self.rows, per_word=2)
            pairs = self._tensor(self.name, -(-outputs // 2), inputs, dtype=torch.int8, needed=needed)
            values = PackedRows(pairs, (0, 1), signed=True)
        for name in filter(self.files.has, (f"{self.name}_offset", f"{self.name}_offset_second")):
            if self.files.stored(name).any():
                raise ConfigError(f"tensor {name} is not zero, and only symmetric W4A8 weights are supported")
        scales = self._tensor(f"{self.name}_scale", outputs, 1).float()
        name = f"{self.name}_scale_second"
        if not (self.files.has(name) or self.format.group_size):
            return StoredInt4(values, scales, None, whole_row_group(inputs))
        # Older descriptions do not give the size of a group.
        groups = max(math.prod(self.files.stored(name, needed=NO_VALUES).shape[-1:]), 1)
        if inputs % (groups * GROUP_STEP):
            raise ConfigError(
                f"tensor {name} cuts {inputs} inputs into {groups} groups, whose size is not a multiple of "
                f"{GROUP_STEP}"
            )
        return StoredInt4(values, scales * self._tensor(name, outputs, groups), None, inputs // groups)

    def _group_size(self) -> int:
        return self.format.group_size or whole_row_group(self.shape[-1])

    def _group_count(self) -> int:
        return -(-self.shape[-1] // self._group_size())

    def _one_in_each_byte(self, name: str, rows: int, columns: int) -> PackedRows:
        values = self._tensor(name, rows, columns, dtype=torch.int8, needed=self.rows)
        low, high = take(values, (self.rows,)).aminmax()
        if low < -8 or high > 7:
            raise ConfigError(f"tensor {name} should have 4 bits, but its values run from {low} to {high}")
        return PackedRows(values, (0,), signed=True)

    def _tensor(
        self, name: str, *shape: int, dtype: torch.dtype | None = None, needed: range | None = None
    ) -> Tensor:
        """`needed` counts along the first dimension of `shape`."""
        stack = () if self.index is None else ([self.index],)
        part = stack if needed is None else (*stack, needed)
        tensor = self.files.stored(name, (*self.shape[:-2], *shape), part)
        if dtype and tensor.dtype != dtype:
            raise ConfigError(f"tensor {name} is {tensor.dtype}, but its format needs {dtype}")
        return tensor if self.index is None else tensor[self.index]


def _words(values: int) -> int:
    return -(-values // 8)
