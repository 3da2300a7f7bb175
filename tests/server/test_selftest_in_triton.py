"""The last stage of `selftest`: one request through the embedded server."""

import io
from dataclasses import replace

import psutil
import pytest

from npu_runtime import EngineConfig, NpuError
from npu_runtime.diagnostics import server_check
from npu_runtime.diagnostics.selftest import Selftest
from npu_runtime.serving.installation import Host


def selftest(folder):
    report = io.StringIO()
    run = Selftest(EngineConfig(model=folder, platform="cpu", max_num_seqs=2), report, io.StringIO())
    run.run(in_triton=True)
    return run.failed, report.getvalue()


def test_the_model_answers_inside_triton_and_the_server_ends(tiny):
    before = psutil.Process().children()
    failed, report = selftest(tiny())
    assert failed == []
    assert "inside Triton        ok      answered" in report
    assert "[llm] loaded on cpu" in report
    assert set(psutil.Process().children()) <= set(before)


def test_it_is_skipped_without_the_server_extra(tiny, monkeypatch):
    host = replace(Host.inspect(), server_folder=None)
    monkeypatch.setattr(Host, "inspect", lambda: host)
    failed, report = selftest(tiny())
    assert failed == []
    assert "ok      skipped, since the embedded server needs the package nvidia-pytriton" in report


@pytest.mark.full
def test_a_load_that_fails_inside_triton_is_reported_with_its_cause(tiny):
    with pytest.raises(NpuError, match=r"ended with status 1: .*'max_model_len' cannot be"):
        server_check.ask_server(EngineConfig(model=tiny(), max_model_len=10**9), io.StringIO())
