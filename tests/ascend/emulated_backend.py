"""The real backend, in a process where the platform `emulated` is an A2."""

import sys
from importlib import import_module

from backend.model import TritonPythonModel
from npu_runtime.platforms.registry import PLATFORMS

__all__ = ["TritonPythonModel"]


def start(config, model):
    # Imported as late as the real platform is, which shows that torchair loads inside Triton.
    from tests.ascend.emulated_npu import EmulatedNpu

    # Like CANN's own modules, this one is found only through PYTHONPATH.
    import_module("from_the_toolkit")
    print(f"emulating device {config.device_ids[0]}", file=sys.stderr, flush=True)
    return EmulatedNpu("a2").start(config, model)


PLATFORMS["emulated"] = start
