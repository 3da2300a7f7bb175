from functools import cache

import pytest

from tests.support import images


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Returns the folder of a small random checkpoint, by its name in `images.VARIANTS`."""
    return cache(lambda name: images.write(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def load_seeing(load, seeing):
    return lambda name="qwen3-vl", **keys: load(seeing(name), **{"dtype": "float32"} | keys)
