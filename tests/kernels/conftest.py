import pytest
import torch

from npu_runtime.platforms.cpu.library import Kernels, usable_instruction_sets
from npu_runtime.platforms.cpu.operators import CpuOperators
from npu_runtime.platforms.pytorch.operators import TorchOperators
from tests.kernels import amx_model
from tests.kernels.hosted import BUILDS, HostedKernels

_NATIVE = usable_instruction_sets()
_MODELLED = ["amx_model"] * (_NATIVE[0] == "avx512_bf16")


def _build(name):
    """One worker runs all the tests of a build, since two must not compile in the same folder."""
    return pytest.param(name, marks=[pytest.mark.xdist_group(name), *[pytest.mark.full] * (name in BUILDS)])


def _open(name):
    if name in BUILDS:
        return HostedKernels(name)
    if name in _MODELLED:
        amx_model.install()
    return Kernels(name.removesuffix("_model"), threads=3)


@pytest.fixture(scope="session", params=[_build(name) for name in (*_NATIVE, *_MODELLED, *BUILDS)])
def kernels(request):
    built = _open(request.param)
    take = built.activations.empty

    def take_poisoned(shape, *dtype):
        """A missing write then shows, even in a buffer that last held the right answer."""
        buffer = take(shape, *dtype)
        return buffer.fill_(torch.nan if buffer.is_floating_point() else -7)

    built.activations.empty = take_poisoned
    yield built
    if request.param in BUILDS:
        built.close()


@pytest.fixture
def ops(kernels):
    return CpuOperators(kernels, torch.float32)


@pytest.fixture
def reference():
    return TorchOperators(torch.device("cpu"), torch.float32)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
