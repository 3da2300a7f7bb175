"""Finds and runs Triton's perf_analyzer."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from npu_runtime.errors import ConfigError, NpuError
from npu_runtime.serving.installation import Host

_HOW_TO_GET_IT = """perf_analyzer was not found. With glibc 2.38 or later: pip install perf-analyzer
On older x86-64 systems that package is empty, and an earlier client wheel has one that runs:
  pip install --no-deps --only-binary :all: --platform manylinux1_x86_64 --target sdk tritonclient==2.51.0
Then pass --perf-analyzer sdk/bin/perf_analyzer"""
# That one needs these. The embedded server's wheel has them, under other names.
_BORROWED_LIBRARIES = {"libb64.so.0d": "libb64-*", "libcudart.so.12": "libcudart-*"}
_QUOTED_LINES = 8
# Triton counts a request only after its last response. So at the end of a very short run, the statistics may
# lack a model, and perf_analyzer then fails with these words.
_EARLY_STATISTICS = b"failed to find the requested model version"


class PerfAnalyzer:
    def __init__(self, path: Path | None) -> None:
        folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        found = shutil.which(path.absolute() if path else "perf_analyzer", path=folders)
        if not found:
            raise ConfigError(f"{path} is not a program" if path else _HOW_TO_GET_IT)
        self._program = found

    def run(self, url: str, model: str, concurrency: int, inputs: list[dict[str, Any]]) -> list[Any] | None:
        """Sends each set of inputs once, and returns the exported requests. None asks for another run."""
        with tempfile.TemporaryDirectory() as scratch:
            data, export = Path(scratch, "inputs.json"), Path(scratch, "export.json")
            data.write_text(json.dumps({"data": inputs}))
            command = [
                self._program,
                *("-m", model, "-u", url, "-i", "grpc", "--async", "--streaming", "--max-threads=1"),
                f"--concurrency-range={concurrency}",
                f"--request-count={len(inputs)}",
                f"--input-data={data}",
                f"--profile-export-file={export}",
            ]
            done = subprocess.run(
                command, env=_environment(Path(scratch)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
            if done.returncode and _EARLY_STATISTICS in done.stdout:
                return None
            if done.returncode or not export.exists():
                said = done.stdout.decode(errors="replace").strip().splitlines()[-_QUOTED_LINES:]
                raise NpuError("\n".join([f"perf_analyzer failed with status {done.returncode}:", *said]))
            try:
                requests: list[Any] = json.loads(export.read_text("utf-8", "replace"))["experiments"][0][
                    "requests"
                ]
            except ValueError:
                return None
            return requests


def _environment(scratch: Path) -> dict[str, str]:
    if bundled := Host.inspect().bundled_libraries:
        for name, pattern in _BORROWED_LIBRARIES.items():
            for library in sorted(bundled.glob(pattern))[:1]:
                (scratch / name).symlink_to(library)
    folders = filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(scratch)])
    return {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(folders)}
