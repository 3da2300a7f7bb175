"""Rank 0's view of the other ranks: starts those on its host, waits for the rest, and watches them all."""

import logging
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path

import torch.distributed as dist

from npu_runtime.config import EngineConfig
from npu_runtime.distributed import peers
from npu_runtime.distributed.heartbeat import LONGEST_SILENCE, Heartbeat, StuckError
from npu_runtime.distributed.rendezvous import Rendezvous
from npu_runtime.errors import ConfigError, UnavailableError
from npu_runtime.platforms.platform import COLLECTIVE_TIMEOUT

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 3


class Team:
    """Once a rank is lost, so is the engine: the others are in the middle of a collective."""

    def __init__(self, config: EngineConfig) -> None:
        if dist.is_initialized():
            raise ConfigError("this process already uses torch.distributed; close the other engine first")
        self.loss: UnavailableError | None = None
        self.on_loss: Callable[[UnavailableError], None] = lambda error: None
        self._config = config
        self._rendezvous = Rendezvous.open(config)
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._heartbeat: Heartbeat | None = None
        self._losing = threading.RLock()

    @contextmanager
    def assembling(self) -> Iterator[None]:
        """Inside, the ranks are connected and load their shards. A worker's failure becomes a ConfigError."""
        try:
            with self._rendezvous.on_its_network():
                self._gather_workers()
                self._rendezvous.join(0, self._config.world_size)
                self._heartbeat = Heartbeat(self._lose)
                yield
            self._heartbeat.mark_loaded()
        except BaseException as cause:
            theirs = self._workers_cause()
            self.loss = UnavailableError("the engine did not start")
            self.close()
            if theirs and isinstance(cause, Exception):
                raise ConfigError(theirs) from cause
            raise

    @contextmanager
    def stepping(self) -> Iterator[None]:
        heartbeat = self._heartbeat
        if self.loss:
            raise copy(self.loss)
        assert heartbeat
        try:
            with heartbeat.timing_step():
                yield
        except BaseException as cause:
            # A copy, since a traceback that was kept would keep the process groups and their ports.
            loss = copy(self._lose(cause))
            if isinstance(cause, Exception):
                raise loss from cause
            raise

    def close(self) -> None:
        # After this, no other thread looks for the cause of a loss, which needs the store.
        with self._losing:
            is_whole, self.loss = not self.loss, self.loss or UnavailableError("the engine is closed")
        if not (is_whole and self._dismiss_workers()):
            self._cut_off_workers()
        self._heartbeat = None
        self._rendezvous.close()
        if dist.is_initialized():
            # A group waits for its collectives, and one with a silent host does not end.
            leaving = threading.Thread(target=dist.destroy_process_group, daemon=True)
            with suppress(RuntimeError):  # no thread starts while the interpreter exits
                leaving.start()
                leaving.join(_EXIT_SECONDS)

    def _gather_workers(self) -> None:
        config, address = self._config, self._rendezvous.address
        for rank in range(1, config.ranks_per_node):
            command = [sys.executable, "-m", "npu_runtime", "worker", str(address), "--rank", str(rank)]
            # In a session of its own, Ctrl-C reaches only rank 0, which then ends the workers in order.
            # In the folder that holds this package it is found, even inside Triton's backend directory.
            self._workers[rank] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, cwd=Path(__file__).parents[2], start_new_session=True
            )
        if config.nnodes > 1:
            remote = config.world_size - config.ranks_per_node
            logger.info("waiting for %d workers of other hosts: triton-npu worker %s", remote, address)
        deadline = time.monotonic() + COLLECTIVE_TIMEOUT.total_seconds()
        while absent := self._rendezvous.absent(config.world_size):
            if time.monotonic() > deadline or self._rendezvous.failure() or self._exits():
                raise ConfigError(f"ranks {absent} did not join at {address}")
            time.sleep(_POLL_SECONDS)

    def _lose(self, cause: BaseException) -> UnavailableError:
        with self._losing:
            if self.loss is None:
                unknown = f"a step failed, or a rank is gone ({cause!r})"
                reason = cause if isinstance(cause, StuckError) else self._workers_cause() or unknown
                self.loss = UnavailableError(
                    f"the engine has stopped: {reason}; unload the model, and load it again"
                )
                logger.error("%s", self.loss)
                self.on_loss(self.loss)
                self._cut_off_workers()
            return self.loss

    def _workers_cause(self) -> str | None:
        # A process's sockets close a moment before it can be reaped.
        time.sleep(_POLL_SECONDS)
        exits = self._exits()
        # A rank that was killed reports nothing, and its neighbours report only that it is gone.
        killed = [f"rank {rank} died ({signal.strsignal(-code)})" for rank, code in exits.items() if code < 0]
        ended = [f"rank {rank} ended with status {code}" for rank, code in exits.items()]
        return next(filter(None, [*killed, self._rendezvous.failure(), *ended]), None)

    def _exits(self) -> dict[int, int]:
        return {rank: code for rank, worker in self._workers.items() if (code := worker.poll()) is not None}

    def _dismiss_workers(self) -> bool:
        """Whether all have left in good order."""
        if not (self._heartbeat and self._heartbeat.stop()):
            return False
        try:
            for transfer in peers.start_sending(None, range(1, self._config.world_size)):
                transfer.wait(LONGEST_SILENCE)
        except RuntimeError:
            return False
        return self._await_exits()

    def _cut_off_workers(self) -> None:
        """Those of other hosts end when their connections do, and so does a wait for them here."""
        for worker in self._workers.values():
            worker.kill()
        peers.disconnect()
        self._await_exits()
        self._workers = {}

    def _await_exits(self) -> bool:
        # One that is stuck in a driver may take long to go, even when it is killed.
        deadline = time.monotonic() + _EXIT_SECONDS
        try:
            for worker in self._workers.values():
                worker.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return False
        return True
