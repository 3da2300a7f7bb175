from functools import cache

import pytest

from tests.support import adapters, timing


@pytest.fixture(scope="session")
def adapters_of(tiny, tmp_path_factory):
    """Returns the folder of each kind of adapter, for a tiny checkpoint's name."""
    return cache(lambda name="llama": adapters.write_kinds(tiny(name), tmp_path_factory.mktemp("adapters")))


@pytest.fixture(scope="session")
def load_adapted(load, adapters_of):
    def load_adapted(model="llama", **keys):
        usual = {"enable_lora": True, "lora_modules": adapters_of(model), "num_gpu_blocks_override": 64}
        return load(model, **usual | keys)

    return load_adapted


@pytest.fixture
def _quick_reader(monkeypatch):
    """For tests in which the running requests must outlast the reading of another adapter."""
    timing.wait_for_adapter_files(monkeypatch)
