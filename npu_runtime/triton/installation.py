"""Sets up the Triton server from NVIDIA's `nvidia-pytriton` wheel to run with this Python."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from npu_runtime.config import EngineConfig, read_config
from npu_runtime.errors import ConfigError

MODEL_NAME = "llm"
_OLDEST_GLIBC = (2, 35)
# Triton puts the model's name and its folders, unquoted, into a shell command that starts the backend.
_SHELL_SAFE = re.compile(r"[\w@%+=:,./-]+")


@dataclass(frozen=True)
class Host:
    """What the embedded server depends on."""

    python: str
    glibc: str | None
    numpy: str
    libpython: Path | None
    server_folder: Path | None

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
        )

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
        assert host.libpython
        self.executable = host.server_folder / "bin" / "tritonserver"
        self._folder = host.server_folder
        self._stub = host.server_folder / "python_backend_stubs" / host.python / "triton_python_backend_stub"
        self._libraries = [host.libpython.parent, host.server_folder.parents[1] / "nvidia_pytriton.libs"]

    def write_backends(self, target: Path) -> None:
        # Copies, because Triton refuses symbolic links here.
        shutil.copytree(self._folder / "backends" / "python", target / "python")
        shutil.copy(self._stub, target / "python")
        (target / "npu").mkdir()
        (target / "npu" / "model.py").write_bytes(_shared("backend/model.py").read_bytes())

    def environment(self) -> dict[str, str]:
        return {
            **os.environ,
            # The stub takes its packages from the first python3 on the PATH, and ignores PYTHONPATH.
            "PATH": _prepend("PATH", [Path(sys.executable).parent]),
            "LD_LIBRARY_PATH": _prepend("LD_LIBRARY_PATH", self._libraries),
        }


@contextmanager
def run_folder() -> Iterator[Path]:
    """A private temporary folder for the backends and the repository."""
    parent = tempfile.gettempdir()
    with tempfile.TemporaryDirectory(
        prefix="triton-npu-", dir=parent if _SHELL_SAFE.fullmatch(parent) else "/tmp"
    ) as folder:
        yield Path(folder)


def link_repository(target: Path, repository: Path) -> None:
    """Gives the user's repository a path that Triton can handle."""
    if not repository.is_dir():
        raise ConfigError(f"the model repository {repository} is not a folder")
    if (repository / "config.pbtxt").exists():
        raise ConfigError(f"{repository} is one model; the model repository is the folder that holds it")
    for model in repository.iterdir():
        if model.is_dir() and not _SHELL_SAFE.fullmatch(model.name):
            raise ConfigError(
                f"Triton cannot start the model {model.name!r}: its name has spaces or shell characters"
            )
    target.symlink_to(repository)


def default_config() -> EngineConfig:
    return read_config(_shared(f"model_repository/{MODEL_NAME}/1/model.json"))


def write_repository(target: Path, config: EngineConfig, model_folder: Path) -> None:
    """The packaged model repository, set to serve this checkpoint."""
    (target / MODEL_NAME / "1").mkdir(parents=True)
    (target / MODEL_NAME / "config.pbtxt").write_bytes(
        _shared(f"model_repository/{MODEL_NAME}/config.pbtxt").read_bytes()
    )
    settings = {**config.model_dump(exclude_defaults=True), "model": str(model_folder)}
    (target / MODEL_NAME / "1" / "model.json").write_text(json.dumps(settings))


def _shared(name: str) -> Path:
    return Path(str(resources.files("npu_runtime") / "share")) / name


def _prepend(variable: str, folders: list[Path]) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
