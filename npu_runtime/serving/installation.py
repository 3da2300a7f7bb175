"""Sets up the Triton server from NVIDIA's `nvidia-pytriton` wheel to run with this Python."""

import fcntl
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from npu_runtime.errors import ConfigError
from npu_runtime.triton.repository import packaged

_OLDEST_GLIBC = (2, 35)
# The run folder's path goes unquoted into a shell command, and into a gRPC address.
_ADDRESS_SAFE = re.compile(r"[\w@+=:./-]+", re.ASCII)
# The path of a Unix socket has at most 107 bytes, and the run folder and the socket's name take 30.
_LONGEST_TEMPORARY_PATH = 77
_GUARD_PACKAGES = ("hpack", "httptools", "uvloop")


@dataclass(frozen=True)
class Host:
    """What the embedded server depends on."""

    python: str
    glibc: str | None
    numpy: str
    libpython: Path | None
    server_folder: Path | None
    missing_packages: tuple[str, ...] = ()

    @classmethod
    def inspect(cls) -> "Host":
        libc, version = platform.libc_ver()
        wheel = importlib.util.find_spec("pytriton")
        python = sysconfig.get_python_version()
        # A Python that was moved after its build may still name its old LIBDIR.
        folders = [Path(sysconfig.get_config_var("LIBDIR")), Path(sys.base_prefix, "lib")]
        candidates = [folder / f"libpython{python}.so.1.0" for folder in folders]
        return cls(
            python=python,
            glibc=version if libc == "glibc" else None,
            numpy=importlib.metadata.version("numpy"),
            libpython=next((path for path in candidates if path.exists()), None),
            server_folder=Path(wheel.origin).parent / "tritonserver" if wheel and wheel.origin else None,
            missing_packages=tuple(name for name in _GUARD_PACKAGES if not importlib.util.find_spec(name)),
        )

    @property
    def bundled_libraries(self) -> Path | None:
        return self.server_folder and self.server_folder.parents[1] / "nvidia_pytriton.libs"

    def problems(self) -> list[str]:
        found = []
        if not self.glibc or tuple(map(int, self.glibc.split(".")[:2])) < _OLDEST_GLIBC:
            found.append(
                f"glibc 2.35 or later, as in Ubuntu 22.04 and Debian 12 (this has {self.glibc or 'none'})"
            )
        if not self.server_folder:
            found.append(
                "the package nvidia-pytriton: install this project with its extra, pip install '.[server]'"
            )
        elif not (self.server_folder / "python_backend_stubs" / self.python).exists():
            found.append(f"Python 3.10 to 3.12 (this is {self.python})")
        if self.server_folder and self.missing_packages:
            found.append(f"{', '.join(self.missing_packages)}: pip install '.[server]' once more")
        if not self.numpy.startswith("1."):
            found.append(f"NumPy 1 (this environment has {self.numpy}): pip install 'numpy<2'")
        if not self.libpython:
            found.append(
                f"a shared libpython{self.python}: install the system package libpython{self.python}, "
                "or use a Python built with --enable-shared"
            )
        return found


class Installation:
    def __init__(self, host: Host) -> None:
        if problems := host.problems():
            raise ConfigError("the embedded Triton server needs " + "; and ".join(problems))
        assert host.server_folder
        assert host.bundled_libraries
        assert host.libpython
        self.executable = host.server_folder / "bin" / "tritonserver"
        self._folder = host.server_folder
        self._stub = host.server_folder / "python_backend_stubs" / host.python / "triton_python_backend_stub"
        self._libraries = [host.libpython.parent, host.bundled_libraries]

    def write_backends(self, target: Path) -> None:
        # Copies, because Triton refuses symbolic links here.
        shutil.copytree(self._folder / "backends" / "python", target / "python")
        shutil.copy(self._stub, target / "python")
        (target / "npu").mkdir()
        (target / "npu" / "model.py").write_bytes(packaged("backend/model.py").read_bytes())

    def environment(self) -> dict[str, str]:
        return {
            **os.environ,
            # The stub takes its packages from the first python3 on the PATH, and ignores PYTHONPATH.
            "PATH": _prepend("PATH", [Path(sys.executable).parent]),
            "LD_LIBRARY_PATH": _prepend("LD_LIBRARY_PATH", self._libraries),
        }


@contextmanager
def run_folder() -> Iterator[Path]:
    """A private temporary folder for the backends, the repository and Triton's sockets."""
    parent = tempfile.gettempdir()
    is_usable = _ADDRESS_SAFE.fullmatch(parent) and len(os.fsencode(parent)) <= _LONGEST_TEMPORARY_PATH
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(
            tempfile.TemporaryDirectory(prefix="triton-npu-", dir=parent if is_usable else "/tmp")
        )
        descriptor = os.open(folder, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)
        # systemd-tmpfiles deletes files that are ten days old, unless their folder is locked. Without the
        # engines' records, the server would no longer be ready. NFS refuses this lock.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield Path(folder)


def _prepend(variable: str, folders: list[Path]) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
