"""The projections of a W8A8 checkpoint. ModelSlim and compressed-tensors name most of their parts alike."""

import math
from typing import Protocol

import torch
from torch import Tensor

from npu_runtime.checkpoint.schemes import Int8Scheme
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Part, TensorSource, take
from npu_runtime.platforms.matrices import row_sums
from npu_runtime.platforms.operands import Int8Matrix, StaticInput


class StoredTensors(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor: ...

    def stored(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor: ...


class Int8Tensors(TensorSource):
    def __init__(self, files: StoredTensors, scheme: Int8Scheme) -> None:
        self._files = files
        self._scheme = scheme
        for norm, projection in scheme.doubled_norms().items():
            # The scheme names modules as a checkpoint without a vision tower does.
            for name in (norm, norm.replace("model.", "model.language_model.", 1)):
                if self.has(f"{name}.module.weight") and not self._is_same_twice(name):
                    raise ConfigError(
                        f"the checkpoint has both a smoothed and a plain norm before {projection}, which is "
                        "not quantised. That is not supported; quantise it again with a newer ModelSlim"
                    )

    def has(self, name: str) -> bool:
        return self._files.has(name)

    def is_int8(self, name: str) -> bool:
        return self.has(f"{name}_scale") or self.has(name.removesuffix("weight") + "deq_scale")

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        if not self.is_int8(name):
            return self._files.read(name, shape, part)
        matrix = self.read_int8(name, shape, part)
        return matrix.values * matrix.scales[..., None]

    def read_int8(self, name: str, shape: tuple[int, ...], part: Part) -> Int8Matrix:
        if not self.is_int8(name):
            return super().read_int8(name, shape, part)
        module = name.removesuffix(".weight")
        values = take(self._files.stored(name, shape), part)
        if values.dtype != torch.int8:
            raise ConfigError(f"tensor {name} has a scale, but it is {values.dtype} and not int8")
        for offsets in (f"{name}_offset", f"{name}_zero_point"):
            if self.has(offsets) and self._files.stored(offsets).any():
                raise ConfigError(f"tensor {offsets} is not zero, and only symmetric weights are supported")
        static = self._static_input(module)
        if static and self.has(f"{module}.deq_scale"):
            scales = self._scales(f"{module}.deq_scale", shape[:-1]) / static.scale
        else:
            scales = self._scales(f"{name}_scale", shape[:-1])
        return Int8Matrix(values, take(scales, part[: len(shape) - 1]).contiguous(), static)

    def added_bias(self, module: str, shape: tuple[int, ...]) -> Tensor | None:
        if self.has(f"{module}.quant_bias") and self._static_input(module):
            # `quant_bias` is in units of `deq_scale`, and includes a term that cancels the input's offset.
            cancelled = row_sums(self._files.stored(f"{module}.weight", shape)).double()
            cancelled *= self._number(f"{module}.input_offset")
            steps = self._files.stored(f"{module}.quant_bias", shape[:1]) + cancelled
            bias = steps.float() * self._scales(f"{module}.deq_scale", shape[:1])
        elif self.has(f"{module}.bias"):
            bias = self._files.stored(f"{module}.bias", shape[:1]).float()
        else:
            return None
        return bias if bias.any() else None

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

    def _scales(self, name: str, outputs: tuple[int, ...]) -> Tensor:
        """Returns a scale for each output. The file has one for each output, each matrix, or all."""
        stored = self._files.stored(name)
        if stored.dtype == torch.int64:
            # The low half holds the bits of a float32.
            stored = stored.int().view(torch.float32)
        for shape in (outputs, (*outputs[:-1], 1), (1,)):
            if stored.numel() == math.prod(shape):
                return stored.float().reshape(shape).expand(outputs)
        raise ConfigError(
            f"tensor {name} has shape {list(stored.shape)}, but only one scale for each of the "
            f"{outputs[-1]} outputs, or one for all, is supported"
        )
