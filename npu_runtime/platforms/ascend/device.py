"""The one object through which the Ascend code reaches the SoC, memory formats and graphs."""

import atexit
import faulthandler
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_runtime.platforms.accelerator.device import Device
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.platform import Result

FORMAT_ND, FORMAT_NZ = 2, 29
_EXIT_SECONDS, _STDERR = 10, 2
# The two versions of the fused attention call have these names for the lengths. Each ignores the other's.
_LENGTH_KEYS = ("actual_seq_lengths_kv", "actual_seq_kvlen")


class NpuDevice(Device):
    collective_backend = "hccl"

    @property
    def soc_version(self) -> int:
        return int(self.runtime.get_soc_version())

    @property
    def cann_version(self) -> str:
        return str(self.runtime.utils.get_cann_version())

    def has_operator(self, name: str) -> bool:
        """Whether torch_npu has this call. Those of ATB exist only once NNAL's library has loaded."""
        return any(hasattr(calls, name) for calls in (torch.ops.npu, torch.ops.atb, torch.ops.aten))

    def configure(self) -> None:
        # Without the first, operators are compiled for each new shape. Without the second, NZ becomes ND.
        self.runtime.set_compile_mode(jit_compile=False)
        self.runtime.config.allow_internal_format = True
        _limit_exit(self.runtime, self.torch_device)

    def empty_nz(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        empty: Tensor = torch_npu.empty_with_format(
            size=shape, dtype=dtype, device=self.torch_device, acl_format=FORMAT_NZ
        )
        return empty

    def group_options(self, settings: dict[str, int]) -> object:
        """What torch takes for one communicator with these HCCL settings."""
        options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
        options.hccl_config = settings
        return options

    def communicator_name(self, group: Group) -> str:
        """What the fused collectives call this group."""
        groups: Any = torch._C._distributed_c10d
        backend = groups._resolve_process_group(group.name)._get_backend(self.torch_device)
        return str(backend.get_hccl_comm_name(group.rank))

    def new_graph(self) -> Any:
        return self.runtime.NPUGraph()

    def record(self, run: Callable[[], Result], refreshable: bool = False) -> tuple[Any, Result]:
        """In a refreshable graph, each fused attention call waits for `refresh_lengths` at every replay."""
        graph = self.new_graph()
        with self.runtime.graph(graph, pool=self.graph_pool, auto_dispatch_capture=refreshable):
            return graph, run()

    def refresh_lengths(self, graph: Any, context_lens: list[Sequence[int]]) -> None:
        """Those of each recorded call, in order."""
        graph.update(cpu_update_input=[dict.fromkeys(_LENGTH_KEYS, each) for each in map(list, context_lens)])

    def compile(
        self, method: Callable[..., Result], options: Any, cache: Path | None
    ) -> Callable[..., Result]:
        """Compiles a method of an nn.Module with torchair, on its first call."""
        import torchair

        if cache is None:
            backend = torchair.get_npu_backend(compiler_config=options)
            return torch.compile(method, backend=backend, fullgraph=True, dynamic=False)
        compiled: Callable[..., Result] = torchair.inference.cache_compile(
            method, config=options, dynamic=False, cache_dir=str(cache), ge_cache=True
        )
        return compiled


@cache
def _limit_exit(runtime: Any, device: torch.device) -> None:
    """Once for a device, however many engines it has had."""
    atexit.register(_finish_or_exit, runtime, device)


def _finish_or_exit(runtime: Any, device: torch.device) -> None:
    """Runs before torch_npu's own exit handler, which waits for a blocked device without a time limit."""
    faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True, file=_STDERR)
    try:
        with suppress(RuntimeError):
            runtime.synchronize(device)
    finally:
        faulthandler.cancel_dump_traceback_later()
