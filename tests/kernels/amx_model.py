"""Lets this process run the `amx` kernels on a CPU that has their other instructions."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path


@cache
def install():
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "amx_model.so"
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run(["c++", "-O2", "-mfma", "-shared", "-fPIC", source, "-o", library], check=True)
        model = ctypes.CDLL(str(library))
    model.install_amx_model()
