"""All that depends on hardware. Nothing outside this package knows one platform from another."""

import os


def postpone_device_imports() -> None:
    """For the entry point of a process, before it imports torch.

    torch would otherwise import torch_npu by itself, and fail without saying why if CANN is not set up.
    """
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
