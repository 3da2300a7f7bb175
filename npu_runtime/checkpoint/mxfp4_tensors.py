"""gpt-oss's experts. Each 32 weights are 16 bytes in NAME_blocks, and an exponent in NAME_scales."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_runtime.checkpoint.nibbles import PackedColumns
from npu_runtime.checkpoint.small_floats import powers_of_two
from npu_runtime.checkpoint.stored_tensors import QuantisedTensors
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Part, take, whole_part
from npu_runtime.platforms.matrices import as_float
from npu_runtime.platforms.operands import Mxfp4Matrix

BLOCK_SIZE = 32


def mxfp4_outline(outputs: int, inputs: int) -> Mxfp4Matrix:
    """Returns a matrix of this size without values."""
    values = torch.empty(outputs, inputs, dtype=torch.uint8, device="meta")
    scales = torch.empty(outputs, -(-inputs // BLOCK_SIZE), device="meta")
    return Mxfp4Matrix(values, scales, None, BLOCK_SIZE, inputs)


class Mxfp4Tensors(QuantisedTensors):
    def has(self, name: str) -> bool:
        return self._files.has(name) or bool(self.bits(name))

    def bits(self, name: str) -> int | None:
        return 4 if self._files.has(f"{name}_blocks") else None

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        if not self.bits(name):
            return self._files.read(name, shape, part)
        experts, *others = whole_part(part, shape)
        matrices = (self.read_quantised(name, shape, ([expert], *others)) for expert in experts)
        return torch.stack([as_float(matrix, torch.float32) for matrix in matrices])

    def read_quantised(self, name: str, shape: tuple[int, ...], part: Part) -> Mxfp4Matrix:
        (expert,), rows, inputs = whole_part(part, shape)
        if shape[-1] % BLOCK_SIZE:
            raise ConfigError(
                f"config.json gives {name} {shape[-1]} inputs, but MXFP4 needs a multiple of {BLOCK_SIZE}"
            )
        if (
            not (isinstance(inputs, range) and inputs)
            or inputs.start % BLOCK_SIZE
            or inputs.stop % BLOCK_SIZE
        ):
            raise ConfigError(
                f"the {shape[-1] // BLOCK_SIZE} blocks of {BLOCK_SIZE} inputs in {name} are too few for this "
                "many ranks; use fewer, or set 'enable_expert_parallel'"
            )
        in_blocks = (*shape[:-1], shape[-1] // BLOCK_SIZE)
        packed = self._of_expert(f"{name}_blocks", (*in_blocks, BLOCK_SIZE // 2), expert, rows)
        values = PackedColumns(packed.flatten(1).view(torch.int32)).unpack(rows, inputs)
        exponents = self._of_expert(f"{name}_scales", in_blocks, expert, rows)
        blocks = range(inputs.start // BLOCK_SIZE, inputs.stop // BLOCK_SIZE)
        scales = powers_of_two(take(exponents, (rows, blocks)), f"{name}_scales")
        return Mxfp4Matrix(values, scales, None, BLOCK_SIZE, len(inputs))

    def _of_expert(self, name: str, shape: tuple[int, ...], expert: int, rows: Sequence[int]) -> Tensor:
        stack = self._files.stored(name, shape, needed=([expert], rows))
        if stack.dtype != torch.uint8:
            raise ConfigError(f"tensor {name} is {stack.dtype}, but MXFP4 needs {torch.uint8}")
        return stack[expert]
