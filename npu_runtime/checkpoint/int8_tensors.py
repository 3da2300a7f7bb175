"""The projections of an int8 checkpoint. ModelSlim and compressed-tensors name most of their parts alike."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from npu_runtime.checkpoint.integer_scheme import W8A16, IntegerScheme
from npu_runtime.checkpoint.stored_tensors import NO_VALUES, QuantisedTensors, StoredTensors
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Part, index_tensor, take, whole_part
from npu_runtime.platforms.matrices import row_sums
from npu_runtime.platforms.operands import Int4Matrix, Int8Matrix, StaticInput

logger = logging.getLogger(__name__)


class Int8Tensors(QuantisedTensors):
    def __init__(self, files: StoredTensors, scheme: IntegerScheme) -> None:
        super().__init__(files)
        self._scheme = scheme
        self._widens_w8a16 = W8A16 in scheme.formats and any(map(self._has_groups_or_offsets, files.names))
        if self._widens_w8a16:
            logger.warning("the W8A16 weights have groups or offsets, so they are widened to floats")
        for norm, projection in scheme.doubled_norms().items():
            # The scheme names modules as a checkpoint without a vision tower does.
            for name in (norm, norm.replace("model.", "model.language_model.", 1), f"language_model.{norm}"):
                if self.has(f"{name}.module.weight") and not self._is_same_twice(name):
                    raise ConfigError(
                        f"the checkpoint has both a smoothed and a plain norm before {projection}, which is "
                        "not quantised. That is not supported; quantise it again with a newer ModelSlim"
                    )

    def has(self, name: str) -> bool:
        return self._files.has(name)

    def bits(self, name: str) -> int | None:
        has_scale = self.has(f"{name}_scale") or self.has(name.removesuffix("weight") + "deq_scale")
        return 8 if has_scale and not self._is_widened(name) else None

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        if self._is_widened(name):
            return self._widen(name, shape, part)
        if not self.bits(name):
            return self._files.read(name, shape, part)
        matrix = self._read_int8(name, shape, part)
        return matrix.values * matrix.scales[..., None]

    def read_quantised(self, name: str, shape: tuple[int, ...], part: Part) -> Int8Matrix | Int4Matrix:
        stack = self._read_int8(name, shape, part)
        return replace(stack, values=stack.values.flatten(0, -2), scales=stack.scales.flatten())

    def _read_int8(self, name: str, shape: tuple[int, ...], part: Part) -> Int8Matrix:
        """A part of a stack stays three-dimensional."""
        module = name.removesuffix(".weight")
        values = self._values(name, shape, part)
        outputs = part[: len(shape) - 1]
        for offsets in (f"{name}_offset", f"{name}_zero_point"):
            if self.has(offsets) and self._files.stored(offsets).any():
                raise ConfigError(f"tensor {offsets} is not zero, and only symmetric weights are supported")
        static = self._static_input(module)
        if static and self.has(f"{module}.deq_scale"):
            scales = self._scales(f"{module}.deq_scale", shape[:-1], outputs) / static.scale
        else:
            scales = self._scales(f"{name}_scale", shape[:-1], outputs)
        return Int8Matrix(values, scales, static, int8_inputs=not self._scheme.is_weight_only(module))

    def _values(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        values = take(self._files.stored(name, shape, part), part)
        if values.dtype != torch.int8:
            raise ConfigError(f"tensor {name} has a scale, but it is {values.dtype} and not int8")
        return values

    def _is_widened(self, name: str) -> bool:
        """Whether this is a W8A16 weight in a checkpoint with groups or offsets, which no platform takes."""
        module, _, kind = name.rpartition(".")
        return self._widens_w8a16 and kind == "weight" and self._scheme.is_weight_only(module)

    def _has_groups_or_offsets(self, name: str) -> bool:
        module, _, kind = name.rpartition(".")
        if kind == "weight_scale" and self._scheme.is_weight_only(module):
            return math.prod(self._files.stored(name, needed=NO_VALUES).shape[1:]) > 1
        if kind == "weight_offset" and self._scheme.is_weight_only(module):
            return bool(self._files.stored(name).any())
        return False

    def _widen(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        """A weight is (value - offset) * scale, with an offset and a scale for each group of an output."""
        stored_shape = tuple(self._files.stored(f"{name}_scale", needed=NO_VALUES).shape)
        groups = math.prod(stored_shape[1:])
        if len(shape) != 2 or stored_shape[:1] != shape[:1] or not groups or shape[1] % groups:
            raise ConfigError(
                f"tensor {name}_scale has shape {list(stored_shape)}, which does not cut a matrix of "
                f"{list(shape)} into equal groups"
            )
        rows, inputs = whole_part(part, shape)
        group_of_input = index_tensor(inputs) // (shape[1] // groups)

        def by_weight(suffix: str) -> Tensor:
            by_group = take(self._files.stored(name + suffix, stored_shape, (rows,)), (rows,))
            return by_group.float().reshape(len(rows), groups).index_select(1, group_of_input)

        weights = self._values(name, shape, part).float()
        if self.has(f"{name}_offset"):
            weights -= by_weight("_offset")
        return weights.mul_(by_weight("_scale"))

    def added_bias(self, module: str, shape: tuple[int, ...], rows: Sequence[int]) -> Tensor | None:
        part = (rows,)
        if self.has(f"{module}.quant_bias") and self._static_input(module):
            # `quant_bias` is in units of `deq_scale`, and includes a term that cancels the input's offset.
            steps = take(self._files.stored(f"{module}.quant_bias", shape[:1]), part).double()
            if offset := self._number(f"{module}.input_offset"):
                steps = steps + row_sums(self._values(f"{module}.weight", shape, part)).double() * offset
            bias = steps.float() * self._scales(f"{module}.deq_scale", shape[:1], part)
            return bias if bias.any() else None
        if not self.has(f"{module}.bias"):
            return None
        bias = self._files.stored(f"{module}.bias", shape[:1])
        return take(bias, part).float() if bias.any() else None

    def _is_same_twice(self, norm: str) -> bool:
        """Only the smoothed norm is run. Newer releases of ModelSlim store it under the plain name too."""
        if not self.has(f"{norm}.weight"):
            return False
        smoothed = self._files.stored(f"{norm}.module.weight").float()

        def stored_or_zeros(name: str) -> Tensor:
            return self._files.stored(name).float() if self.has(name) else torch.zeros_like(smoothed)

        same_bias = stored_or_zeros(f"{norm}.bias").equal(stored_or_zeros(f"{norm}.module.bias"))
        return same_bias and smoothed.equal(self._files.stored(f"{norm}.weight").float())

    def _static_input(self, module: str) -> StaticInput | None:
        name = f"{module}.input_scale"
        if not (self.has(name) and self._scheme.calibrated(module)):
            return None
        offsets = filter(self.has, (f"{module}.input_offset", f"{module}.input_zero_point"))
        static = StaticInput(self._number(name), round(sum(map(self._number, offsets))))
        if static.scale <= 0:
            raise ConfigError(f"tensor {name} is {static.scale}, so its layer was never calibrated")
        return static

    def _number(self, name: str) -> float:
        stored = self._files.stored(name)
        if stored.numel() != 1 or not math.isfinite(stored.item()):
            raise ConfigError(f"tensor {name} must be one finite number")
        return float(stored)

    def _scales(self, name: str, outputs: tuple[int, ...], part: Part) -> Tensor:
        """Returns the scales of some outputs. The file has one for each output, each matrix, or all."""
        stored = self._files.stored(name)
        for shape in (outputs, (*outputs[:-1], 1), (1,)):
            if stored.numel() == math.prod(shape):
                scales = take(stored.reshape(shape).expand(outputs), part)
                if scales.dtype == torch.int64:
                    # The low half holds the bits of a float32.
                    return scales.int().contiguous().view(torch.float32)
                return scales.to(torch.float32, copy=True).contiguous()
        raise ConfigError(
            f"tensor {name} has shape {list(stored.shape)}, but only one scale for each of the "
            f"{outputs[-1]} outputs, or one for all, is supported"
        )
