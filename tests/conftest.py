from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from npu_runtime import LLM, EngineConfig
from npu_runtime.checkpoint import start_cache
from npu_runtime.checkpoint.download import model_folder
from tests.support import checkpoints, pooling

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server, or another fixture of a wider scope, run in order on one worker."""
    for item in items:
        scopes = {definitions[-1].scope for definitions in item._fixtureinfo.name2fixturedefs.values()}
        if "package" in scopes:
            item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
        elif scopes & {"module", "class"}:
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))


@pytest.fixture(scope="session", autouse=True)
def _own_start_cache(tmp_path_factory):
    """The tests' many checkpoints must not push the developer's own out of the cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(start_cache.FOLDER_VARIABLE, str(tmp_path_factory.mktemp("start-cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _usual_hub():
    """The developer's choice of a hub must not send the tests past their mirrors."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("VLLM_USE_MODELSCOPE", raising=False)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Returns the folder of a small random checkpoint, by its name in `checkpoints.VARIANTS`."""
    return cache(lambda name="llama": checkpoints.write(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def load(tiny):
    """Loads a tiny checkpoint, or a folder, with these model.json keys."""

    def load(model="llama", **keys):
        folder = tiny(model) if isinstance(model, str) else model
        return LLM(EngineConfig(**{"model": folder, "platform": "cpu", "max_num_seqs": 8, **keys}))

    return load


@pytest.fixture(scope="session")
def tiny_pooling(tmp_path_factory):
    """Returns the folder of a small random embedder or reranker, by its name in `pooling.VARIANTS`."""
    return cache(lambda name: pooling.write(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def load_pooling(load, tiny_pooling):
    return lambda name, **keys: load(tiny_pooling(name), **pooling.settings_of(name) | keys)


@pytest.fixture(scope="session")
def smollm():
    return model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def granite():
    return model_folder("ibm-granite/granite-3.1-1b-a400m-instruct")
