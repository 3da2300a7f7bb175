import pytest
import torch

from npu_runtime.platforms.cpu.library import Kernels, best_instruction_set
from npu_runtime.platforms.cpu.operators import CpuOperators
from npu_runtime.platforms.pytorch.operators import TorchOperators
from tests.kernels.hosted import BUILDS, HostedKernels

_BEST = best_instruction_set()
_BEST_FIRST = (["zen4", "avx512_vnni", "avx512", "avx2", "portable"], ["neon_dot", "neon", "portable"])
_NATIVE = next(family[family.index(_BEST) :] for family in _BEST_FIRST if _BEST in family)


def _build(name):
    """One worker runs all the tests of a build, since two must not compile in the same folder."""
    return pytest.param(name, marks=[pytest.mark.xdist_group(name), *[pytest.mark.full] * (name in BUILDS)])


@pytest.fixture(scope="session", params=[_build(name) for name in (*_NATIVE, *BUILDS)])
def kernels(request):
    built = HostedKernels(request.param) if request.param in BUILDS else Kernels(request.param, threads=3)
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
