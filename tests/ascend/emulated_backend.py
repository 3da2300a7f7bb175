"""The real backend, in a process where the platform `emulated` is an A2."""

import sys

from backend.model import TritonPythonModel
from npu_runtime.platforms.registry import PLATFORMS
from tests.ascend.emulated_npu import EmulatedNpu

__all__ = ["TritonPythonModel"]


def start(config, model):
    print(f"emulating device {config.device_ids[0]}", file=sys.stderr, flush=True)
    return EmulatedNpu("a2").start(config, model)


PLATFORMS["emulated"] = start
