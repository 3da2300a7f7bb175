"""The second graph mode: the same `forward`, traced by torch.compile and compiled by torchair."""

import hashlib
import os
import types
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Generic

import torch
import torch_npu
import torchair
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from npu_runtime.platforms.ascend.device import NpuDevice
from npu_runtime.platforms.ascend.settings import TorchairSettings
from npu_runtime.platforms.capture_rules import OperatorInterceptor
from npu_runtime.platforms.platform import Result
from npu_runtime.step import Purpose, Step


class _Traced(torch.nn.Module, Generic[Result]):
    """torchair's cache takes only methods of modules."""

    def __init__(self, forward: Callable[[Step], Result]) -> None:
        super().__init__()
        self.run = forward

    def decode(self, step: Step) -> Result:
        return self.run(step)

    def fresh_method(self, name: str) -> Callable[[Step], Result]:
        """torch.compile and torchair's cache go by code object, so each graph gets its own."""
        code = _Traced.decode.__code__.replace(co_name=name)
        return types.MethodType(types.FunctionType(code, globals(), name), self)


def compile_step(
    npu: NpuDevice, settings: TorchairSettings, forward: Callable[[Step], Result], step: Step
) -> Callable[[Step], Result]:
    # A trace holds for one purpose only.
    passes = tuple(replace(each, purpose=Purpose.SERVE) for each in step.draft_passes)
    guess_pass = step.guess_pass and replace(step.guess_pass, purpose=Purpose.SERVE)
    step = replace(step, purpose=Purpose.SERVE, draft_passes=passes, guess_pass=guess_pass)
    options = torchair.CompilerConfig()
    options.experimental_config.tiling_schedule_optimize = True
    options.experimental_config.frozen_parameter = True
    options.experimental_config.enable_view_optimize = settings.enable_view_optimize

    fingerprint = _fingerprint(npu, settings, forward, step)
    folder = Path(os.environ.get("TORCHAIR_CACHE_HOME", Path.home() / ".cache" / "triton-npu"), fingerprint)
    method = _Traced(forward).fresh_method(f"decode_{fingerprint}")
    compiled = npu.compile(method, options, folder if settings.use_cached_graph else None)
    compiled(step)
    return compiled


def _fingerprint(
    npu: NpuDevice, settings: TorchairSettings, forward: Callable[[Step], object], step: Step
) -> str:
    """Names all that a compiled graph depends on, since torchair loads a cached one without any check."""
    versions = (torch.__version__, torch_npu.__version__, npu.cann_version, npu.soc_version)
    digest = hashlib.sha256(repr((versions, settings, step.sampling.options)).encode())
    digest.update(_source_digest())

    def note(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shapes = tree_map_only(Tensor, lambda tensor: (tensor.shape, tensor.dtype), (args, kwargs))
        digest.update(repr((str(operator), shapes)).encode())
        return operator(*args, **kwargs)

    with OperatorInterceptor(note):
        forward(step)
    return digest.hexdigest()[:24]


@cache
def _source_digest() -> bytes:
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()
