"""NVIDIA GPUs. They share their capture code with Ascend, which makes a GPU the nearest real check of it."""

import os
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.accelerator.device import Device, choose_index
from npu_runtime.platforms.accelerator.platform import AcceleratorPlatform, AcceleratorTraits
from npu_runtime.platforms.cuda.operators import CudaOperators
from npu_runtime.platforms.fallback import with_fallbacks
from npu_runtime.platforms.traits import ModelShape


class CudaDevice(Device):
    collective_backend = "nccl"

    @property
    def has_grouped_mm(self) -> bool:
        """Elsewhere torch lacks the call, or reads the groups' sizes on the host."""
        return hasattr(F, "grouped_mm") and self.runtime.get_device_capability(self.torch_device)[0] in (
            9,
            10,
        )

    def new_graph(self) -> Any:
        return self.runtime.CUDAGraph()


class CudaTraits(AcceleratorTraits):
    # A captured step reads `max_model_len` of cache for every row.
    default_max_num_seqs = 32

    def __init__(self, config: EngineConfig, model: ModelShape) -> None:
        super().__init__(config, model)
        self.block_size = config.block_size or 16


class CudaPlatform(AcceleratorPlatform):
    def __init__(self, config: EngineConfig, model: ModelShape, device: CudaDevice) -> None:
        super().__init__(CudaTraits(config, model), device)
        grouped = device.has_grouped_mm and self.traits.dtype == torch.bfloat16
        fallbacks = [*config.fallback_operators, *([] if grouped else ["experts"])]
        self.ops = with_fallbacks(CudaOperators, fallbacks)(device.torch_device, self.traits.dtype)

    def describe(self) -> str:
        return f"cuda ({self.device.name})"


def start_cuda(config: EngineConfig, model: ModelShape) -> CudaPlatform:
    if not torch.cuda.is_available():
        cause = (
            "no GPU or driver was found" if torch.version.cuda else f"torch {torch.__version__} has no CUDA"
        )
        raise ConfigError(f"the cuda platform cannot start: {cause}")
    index = choose_index(config, torch.cuda, "CUDA_VISIBLE_DEVICES")
    torch.cuda.set_device(index)
    if config.world_size > 1:
        # Only clean up after a failed collective: rank 0 must live to answer UNAVAILABLE.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
    return CudaPlatform(config, model, CudaDevice(torch.cuda, torch.device("cuda", index)))
