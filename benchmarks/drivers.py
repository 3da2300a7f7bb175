"""The peers as contenders. Each stays loaded in a small program that answers commands."""

import os
import re
import select
import signal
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
_GGUF_FORMATS = {16: "BF16", 8: "Q8_0", 4: "Q4_0"}
DEFAULT_TIMEOUT_SECONDS = 900.0
_LOG_TAIL_CHARACTERS = 2000


class PeerError(RuntimeError):
    """A peer gave no answer. `reason` is a few words for its cell in a table."""

    def __init__(self, reason: str, details: str) -> None:
        super().__init__(f"{reason}: {details}")
        self.reason = reason


class Driver:
    """A command is a line of words, and its answer is a line on a pipe that no library's log gets into."""

    def __init__(
        self,
        program: Sequence[object],
        arguments: Sequence[object],
        environment: Mapping[str, str],
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        """`timeout` is the seconds that one answer may take. The first includes loading the model."""
        self._timeout = timeout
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
        if not select.select([self._answers], [], [], self._timeout)[0]:
            raise self._error("timed out")
        if answer := self._answers.readline():
            return answer.strip()
        status = self._process.wait()
        raise self._error(f"crashed ({signal.Signals(-status).name})" if status < 0 else "failed")

    def _error(self, reason: str) -> PeerError:
        self._log.seek(0)
        return PeerError(reason, f"{self._process.args!r}\n{self._log.read()[-_LOG_TAIL_CHARACTERS:]}")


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


def gguf_format(bits: int, options: Sequence[str], case_key: str) -> str:
    """Which 16-bit format is faster depends on the case, so the option `f16-CASE` names one."""
    return "F16" if bits == 16 and f"f16-{case_key}" in options else _GGUF_FORMATS[bits]


def gguf_file(folder: Path, build: LlamaBuild, model: str, format_name: str) -> Path:
    """Each build has its own folder, since ik_llama.cpp cannot load the tensors that llama.cpp fuses."""
    return folder / build.name / f"{Path(model).name}-{format_name}.gguf"


class LlamaCpp(Driver):
    """`options` are those of llama_driver.cpp, and `no-fa-CASE` for a case without flash attention."""

    def __init__(
        self,
        build: LlamaBuild,
        weights: Path,
        threads: int,
        options: Sequence[str],
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        if not weights.exists():
            raise PeerError("no file", f"make {weights} with llama.cpp's converter and llama-quantize")
        # Huge pages for weights that are not mapped from their file, as ours have.
        tunables = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if "huge-pages" in options else {}
        super().__init__([build.driver], [weights, threads, *options], tunables, timeout)
        self._settings = [build.version, *options]
        self._without_flash = [case for key, case in CASES.items() if f"no-fa-{key}" in options]

    def reserve(self, case: Case, longest: int) -> None:
        self._ask("reserve", case.streams, longest, int(case not in self._without_flash))

    def score(self, window: list[int]) -> list[float]:
        return [float(word) for word in self._ask("score", *_words([window])).split()]

    def weight_bytes(self) -> int:
        return int(self._ask("weight_bytes"))

    def describe(self) -> str:
        features = re.findall(r"(\w+) = 1", super().describe())
        return f"{', '.join(self._settings)}; built with {' '.join(features)}"


class Vllm(Driver):
    """In one process: a separate engine core and worker would poll on the cores that compute."""

    def __init__(
        self, python: Path, model: Path, dtype: str, threads: int, longest: int, timeout: float
    ) -> None:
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
            # It fails to load a graph that it compiled ahead of time, and would compile at every start.
            "VLLM_USE_AOT_COMPILE": "0",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        super().__init__([python, _HERE / "vllm_driver.py"], [model, dtype, longest], environment, timeout)
        self._preloaded = [Path(each).name for each in preloaded]

    def describe(self) -> str:
        return ", ".join([super().describe(), *self._preloaded])
