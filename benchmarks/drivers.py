"""The peers as contenders. Each stays loaded in a small program that answers commands."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ctypes.util import find_library
from itertools import chain
from pathlib import Path

from benchmarks.contenders import peak_resident_bytes
from benchmarks.workloads import CASES, Case, Rows

_HERE = Path(__file__).parent
GGUF_FORMATS = {16: "F16", 8: "Q8_0"}


class Driver:
    """A command is a line of words, and its answer is a line on a pipe that no library's log gets into."""

    def __init__(
        self, program: Sequence[object], arguments: Sequence[object], environment: Mapping[str, str]
    ) -> None:
        reading, writing = os.pipe()
        self._answers = os.fdopen(reading)
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            list(map(str, [*program, writing, *arguments])),
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[writing],
            env={**os.environ, **environment},
        )
        os.close(writing)

    def reserve(self, case: Case, longest: int) -> None:
        pass

    def prefill(self, prompts: Rows) -> float:
        return float(self._ask("prefill", *_words(prompts)))

    def decode(self, fed: Rows) -> float:
        return float(self._ask("decode", *_words(fed)))

    def describe(self) -> str:
        return self._ask("describe")

    def peak_bytes(self) -> int:
        return peak_resident_bytes(self._process.pid)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._answers.close()
        self._log.close()

    def _ask(self, *words: object) -> str:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(" ".join(map(str, words)).encode() + b"\n")
            self._process.stdin.flush()
        if answer := self._answers.readline():
            return answer.strip()
        self._log.seek(0)
        raise RuntimeError(f"{self._process.args!r} failed:\n{self._log.read()[-4000:]}")


def _words(rows: Rows) -> list[int]:
    return [len(rows), len(rows[0]), *chain(*rows)]


class LlamaBuild:
    """A source tree of llama.cpp or ik_llama.cpp, with shared libraries built under `build`."""

    def __init__(self, tree: Path, scratch: Path) -> None:
        self.is_ik = (tree / "ggml/src/iqk").exists()
        self.name = "ik_llama.cpp" if self.is_ik else "llama.cpp"
        self.driver = scratch / self.name
        self.version = _revision(tree)
        wanted = ("libllama.so", "libggml.so", "libggml-base.so")
        libraries = [path for name in wanted for path in (tree / "build").resolve().rglob(name)]
        if not any(path.name == "libllama.so" for path in libraries):
            raise SystemExit(f"{tree / 'build'} has no libllama.so; build it with -DBUILD_SHARED_LIBS=ON")
        command = ["c++", "-O2", "-w", _HERE / "llama_driver.cpp", "-o", self.driver, *libraries]
        command += [f"-I{tree}/include", f"-I{tree}/ggml/include", *["-DIK"] * self.is_ik]
        # A build may leave out the kernels of formats that are not measured.
        command += ["-Wl,--allow-shlib-undefined", *(f"-Wl,-rpath,{path.parent}" for path in libraries)]
        subprocess.run(list(map(str, command)), check=True)


def _revision(tree: Path) -> str:
    if not (tree / ".git").is_dir():
        return tree.resolve().name
    return subprocess.check_output(["git", "-C", tree, "rev-parse", "--short", "HEAD"], text=True).strip()


def gguf_file(folder: Path, model: str, bits: int) -> Path:
    path = folder / f"{Path(model).name}-{GGUF_FORMATS[bits]}.gguf"
    if not path.exists():
        raise SystemExit(f"{path} is missing; make it with llama.cpp's convert_hf_to_gguf.py")
    return path


class LlamaCpp(Driver):
    """`options` are those of llama_driver.cpp, and `no-fa-CASE` for a case without flash attention."""

    def __init__(self, build: LlamaBuild, weights: Path, threads: int, options: Sequence[str]) -> None:
        # Huge pages for weights that are not mapped from their file, as ours have.
        tunables = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if "huge-pages" in options else {}
        super().__init__([build.driver], [weights, threads, *options], tunables)
        self._settings = [build.version, weights.name, *options]
        self._without_flash = [case for key, case in CASES.items() if f"no-fa-{key}" in options]

    def reserve(self, case: Case, longest: int) -> None:
        self._ask("reserve", case.streams, longest, int(case not in self._without_flash))

    def surprise(self, window: list[int], first: int) -> float:
        return float(self._ask("surprise", first, *_words([window])))

    def describe(self) -> str:
        features = re.findall(r"(\w+) = 1", super().describe())
        return f"{', '.join(self._settings)}; built with {' '.join(features)}"


class Vllm(Driver):
    """In one process: a separate engine core and worker would poll on the cores that compute."""

    def __init__(self, python: Path, model: Path, dtype: str, threads: int, longest: int) -> None:
        # What vLLM's guide to CPUs preloads, and the binding that it would give its worker.
        root, cores = python.absolute().parent.parent, sorted(os.sched_getaffinity(0))[:threads]
        preloaded = [str(path) for path in root.glob("lib/libiomp5.so")]
        if tcmalloc := find_library("tcmalloc_minimal"):
            preloaded.insert(0, tcmalloc)
        environment = {
            "LD_PRELOAD": ":".join(preloaded),
            "OMP_NUM_THREADS": str(threads),
            "KMP_AFFINITY": f"granularity=fine,explicit,proclist=[{','.join(map(str, cores))}]",
            "KMP_BLOCKTIME": "5",
            "KMP_TPAUSE": "0",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        super().__init__([python, _HERE / "vllm_driver.py"], [model, dtype, longest], environment)
        self._preloaded = [Path(each).name for each in preloaded]

    def describe(self) -> str:
        return ", ".join([super().describe(), *self._preloaded])
