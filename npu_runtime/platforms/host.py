"""The cores and memory that this process may use, for the platforms that run on the host."""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from npu_runtime.errors import ConfigError
from npu_runtime.platforms.capture_rules import OperatorInterceptor
from npu_runtime.platforms.traits import Memory, StepMemory, Traits

# The cache takes this share of the free memory unless `gpu_memory_utilization` is set.
_DEFAULT_SHARE_OF_FREE_MEMORY = 0.25
_LIBC = ctypes.CDLL(None)
# The numbers of these options in glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MOST_REUSED_BYTES = 1 << 30


class HostTraits(Traits):
    def cache_budget(self, memory: Memory, step: StepMemory, collective_bytes: int = 0) -> int:
        free = memory.free - step.largest
        utilization = self.config.gpu_memory_utilization
        if utilization is None:
            return int(free * _DEFAULT_SHARE_OF_FREE_MEMORY)
        return int(min(free, memory.total * utilization - memory.own - step.largest))


def usable_threads() -> int:
    """torch's count, which follows OMP_NUM_THREADS and physical cores, within affinity and CPU quota."""
    threads = min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
    quota = _cgroup_numbers("cpu.max") or _cgroup_numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(threads, math.ceil(quota[0] / quota[1])) if quota else threads


def memory(ranks: int) -> Memory:
    """One rank's share of the host's memory, within the container's limit."""
    system = psutil.virtual_memory()
    limit = _cgroup_numbers("memory.max") or _cgroup_numbers("memory/memory.limit_in_bytes")
    total, own = min([system.total, *limit]) // ranks, psutil.Process().memory_info().rss
    return Memory(total, min(system.available // ranks, total - own), own)


def peak_tensor_bytes(run: Callable[[], object]) -> int:
    """The most memory that tensors made by `run` hold at one time."""
    live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
    peak = 0

    def measure(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal peak
        output = operator(*args, **kwargs)
        live.update(_storages(output) - _storages((args, kwargs)))
        peak = max(peak, sum(storage.nbytes() for storage in live))
        return output

    with OperatorInterceptor(measure):
        run()
    return peak


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}


def map_zeros(num_bytes: int, huge_pages: bool = False) -> Tensor:
    """Zeroed bytes that take physical memory only once they are written."""
    try:
        region = mmap.mmap(-1, max(num_bytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise ConfigError(
            f"the system refused {num_bytes / 2**30:.1f} GiB more memory; use a smaller model, or lower "
            "'num_gpu_blocks_override', 'gpu_memory_utilization' or 'max_num_seqs'"
        ) from None
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        region.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)[:num_bytes]


def release_pages(part: Tensor) -> None:
    """Gives the whole pages of a contiguous part of `map_zeros` back to the system. They then read as 0."""
    start = part.data_ptr() + -part.data_ptr() % mmap.PAGESIZE
    length = (part.data_ptr() + part.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def reuse_freed_memory() -> None:
    """For a process of large temporary tensors, whose pages glibc would otherwise map anew each time."""
    # glibc before 2.35 refuses this size, and the second option alone would make things worse.
    if _LIBC.mallopt(_M_MMAP_THRESHOLD, _MOST_REUSED_BYTES):
        _LIBC.mallopt(_M_TRIM_THRESHOLD, _MOST_REUSED_BYTES)


def _cgroup_numbers(*names: str) -> list[int]:
    """The container's limit in these cgroup files, or nothing if there is none."""
    try:
        words = [word for name in names for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
