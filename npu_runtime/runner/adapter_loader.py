"""Brings a LoRA adapter into one rank's slots, without holding up its steps.

Another thread reads the files and lays this rank's part out. The step's thread then copies that into the
slot, a little before each step.
"""

import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_runtime.checkpoint.adapter_files import AdapterFiles, ModuleUpdate, convert_on_this_thread
from npu_runtime.config import system_path
from npu_runtime.errors import ConfigError
from npu_runtime.layers.projection import LoraTarget, LoraTargets
from npu_runtime.layers.weights import index_tensor
from npu_runtime.platforms.lora import Floats
from npu_runtime.platforms.platform import Platform
from npu_runtime.runner.batch import SwapOrder, SwapReport
from npu_runtime.step import FIRST_ADAPTER_SLOT, NO_ADAPTER

logger = logging.getLogger(__name__)

# About a millisecond of copying.
_BYTES_BETWEEN_STEPS = 8 << 20
# An engine with nothing else to do waits this long for the files. It is the most that a new request waits.
_IDLE_SECONDS = 0.005


class _Staged(NamedTuple):
    digest: str
    # Each table that has yet to be written, with the start of the slot's row in it.
    rows: deque[tuple[Tensor, Tensor]]


class AdapterLoader:
    def __init__(self, platform: Platform, targets: LoraTargets) -> None:
        self._platform = platform
        self._targets = targets
        self._shapes = targets.module_shapes()
        # Found here, since the reader's thread may not touch the device's tensors.
        self._tables = [[(table, table.dtype) for table in each.slots.tables] for each in targets.found]
        self._reader = ThreadPoolExecutor(1, "npu-adapters")
        self._reading: tuple[int, Future[_Staged]] | None = None

    def open(self, folder: Path) -> AdapterFiles:
        return AdapterFiles(folder, self._shapes, self._targets.max_rank)

    def advance(self, order: SwapOrder) -> SwapReport:
        """Call it only while no step is in flight."""
        if self._reading is None or self._reading[0] != order.number:
            self._reading = order.number, self._reader.submit(self._stage, Path(system_path(order.folder)))
        future = self._reading[1]
        if order.is_idle:
            wait([future], _IDLE_SECONDS)
        if not future.done():
            return SwapReport()
        try:
            digest, rows = future.result()
            if order.slot != NO_ADAPTER:
                self._copy_some(rows, order.slot - FIRST_ADAPTER_SLOT)
        except ConfigError as error:
            return SwapReport(error=str(error))
        except Exception as cause:
            logger.exception("an adapter could not be loaded")
            return SwapReport(error=f"{type(cause).__name__}: {cause}")
        return SwapReport(digest, is_copied=not rows)

    def _stage(self, folder: Path) -> _Staged:
        files = self.open(folder)
        rows: deque[tuple[Tensor, Tensor]] = deque()
        for target, tables in zip(self._targets.found, self._tables, strict=True):
            updates = {module: files.read(module, self._platform.traits.dtype) for module in target.modules}
            laid_out = target.slots.lay_out(*_own_part(target, updates))
            for (table, dtype), row in zip(tables, laid_out, strict=True):
                if len(row):
                    rows.append((table, convert_on_this_thread(torch.from_numpy(row), dtype)))
        return _Staged(files.finish(), rows)

    def _copy_some(self, rows: deque[tuple[Tensor, Tensor]], index: int) -> None:
        platform = self._platform
        copied = 0
        with platform.activate():
            while rows and copied < _BYTES_BETWEEN_STEPS:
                table, row = rows[0]
                target = table[index, : len(row)]
                if platform.is_asynchronous:
                    staging = platform.staging_buffer(len(row), row.dtype)
                    _copy_on_host(staging, row)
                    target.copy_(staging, non_blocking=True)
                else:
                    _copy_on_host(target, row)
                copied += row.nbytes
                rows.popleft()


def _own_part(
    target: LoraTarget, updates: dict[str, ModuleUpdate | None]
) -> tuple[list[Floats], list[Floats]]:
    """This rank's columns of each down matrix, and its rows of each up matrix, in its weights' order."""
    inputs = index_tensor(target.inputs).numpy()
    downs = [
        update.down.take(inputs, axis=1) if update else np.empty((0, len(inputs)), np.float32)
        for update in updates.values()
    ]
    ups = []
    for module, _, rows in target.outputs:
        update = updates[module]
        ups.append(update.up[index_tensor(rows).numpy()] if update else np.empty((len(rows), 0), np.float32))
    return downs, ups


def _copy_on_host(target: Tensor, source: Tensor) -> None:
    # torch would wake its own threads, which then spin on the engine's cores.
    target.view(torch.uint8).numpy()[:] = source.view(torch.uint8).numpy()
