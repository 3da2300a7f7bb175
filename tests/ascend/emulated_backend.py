"""The real backend, in a process where the platform `emulated` is an A2."""

import sys

from backend.model import TritonPythonModel
from npu_runtime.platforms.registry import PLATFORMS

__all__ = ["TritonPythonModel"]


def start(config, model):
    # Imported as late as the real platform is, which shows that torchair loads inside Triton.
    from tests.ascend.emulated_npu import EmulatedNpu

    print(f"emulating device {config.device_ids[0]}", file=sys.stderr, flush=True)
    return EmulatedNpu("a2").start(config, model)


PLATFORMS["emulated"] = start
