import io

import pytest

from npu_runtime import EngineConfig
from npu_runtime.diagnostics.selftest import Selftest
from tests.emulator import scenarios
from tests.emulator.adapters import check_adapters, check_swap_beside_a_stream
from tests.platforms.test_cuda import ON_BOTH
from tests.support import adapters

SETTINGS = {"enable_lora": True, "max_loras": 2, **scenarios.CROWDED, **scenarios.TWO_SIZES}


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    return adapters.write_kinds(tiny(), tmp_path_factory.mktemp("adapters"))


@ON_BOTH
def test_adapters_agree_with_peft(tiny, load, gpu, folders, platform):
    llm = load(platform=platform, dtype="float16", lora_modules=folders, **SETTINGS)
    if platform == "emulated_cuda":
        check_swap_beside_a_stream(llm, gpu.runtime.memory, "whole", "subset")
    check_adapters(llm, tiny(), folders)


@pytest.mark.full
def test_selftest_tries_the_operator_and_each_adapter(tiny, gpu, folders, tmp_path):
    listed = folders | {"missing": tmp_path}
    config = EngineConfig(model=tiny(), platform="emulated_cuda", lora_modules=listed, **SETTINGS)
    report = io.StringIO()
    selftest = Selftest(config, report, io.StringIO())
    selftest.run()
    assert selftest.failed == ["adapters"]
    assert "\nadd_lora             ok" in report.getvalue()
    assert "3 of 4 answered; missing: the adapter 'missing' cannot be used" in report.getvalue()
