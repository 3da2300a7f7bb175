"""A rank other than 0: loads its shard, and runs the batches that rank 0 sends."""

import logging
import os
from typing import Any, NamedTuple, NoReturn

from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.config import EngineConfig
from npu_runtime.distributed import peers
from npu_runtime.distributed.heartbeat import Heartbeat
from npu_runtime.distributed.rendezvous import Address, Rendezvous
from npu_runtime.errors import ConfigError, NpuError
from npu_runtime.runner.batch import SwapOrder, TowerOrder
from npu_runtime.runner.collective_checks import follow_orders
from npu_runtime.runner.messages import BatchReader
from npu_runtime.runner.runner import Runner
from npu_runtime.runner.startup import start_runner

logger = logging.getLogger(__name__)


class TorchrunPlace(NamedTuple):
    """A worker's place in the job that holds the workers of all hosts but rank 0's."""

    rank: int
    world_size: int
    local_world_size: int

    def rank_in(self, config: EngineConfig) -> int:
        per_node = config.ranks_per_node
        if (self.world_size, self.local_world_size) != (config.world_size - per_node, per_node):
            raise ConfigError(
                f"torchrun started {self.world_size} workers, {self.local_world_size} on each host, but the "
                f"engine needs --nnodes {config.nnodes - 1} --nproc-per-node {per_node}"
            )
        return per_node + self.rank


def work(address: Address, place: int | TorchrunPlace, model: str | None) -> NoReturn:
    """Ends the process without unwinding, since a device may still be waiting in a collective."""
    rendezvous = Rendezvous.find(address, is_open=isinstance(place, int))
    name = "a worker"
    try:
        config = rendezvous.settings()
        rank = place if isinstance(place, int) else place.rank_in(config)
        name = f"rank {rank}"
        checkpoint = Checkpoint.of(config.model_copy(update={"model": model or config.model}))
        rendezvous.announce(rank)
        with rendezvous.on_its_network():
            rendezvous.join(rank, config.world_size)
            heartbeat = Heartbeat(lambda cause: _leave(f"{name} ends, since the heartbeat stopped: {cause}"))
            own = config.on_device(rank % config.ranks_per_node)
            follow_orders(own, checkpoint)
            runner = start_runner(own, checkpoint)
        heartbeat.mark_loaded()
        _run_batches(runner, heartbeat, answers=rank % config.tensor_parallel_size == 0)
    except Exception as cause:
        message = f"{name} failed: {cause}"
        rendezvous.report_failure(message)
        _leave(message, None if isinstance(cause, NpuError) else cause)
    os._exit(0)


def _run_batches(runner: Runner, heartbeat: Heartbeat, answers: bool) -> None:
    reader = BatchReader()
    transfers: list[Any] = []
    while (message := peers.receive(0)) is not None:
        # The last answer is awaited only now, since an idle rank 0 may leave a step uncollected.
        for transfer in transfers:
            transfer.wait()
        transfers = []
        if isinstance(message, dict) and "tower" in message:
            assert runner.tower
            with heartbeat.timing_step():
                pixels = peers.receive_bytes(0, size) if (size := message["pixel_bytes"]) else None
                report = runner.tower.advance(TowerOrder(*message["tower"]), pixels)
            transfers = peers.start_sending(report, [0]) if answers else []
            continue
        if isinstance(message, dict):
            with heartbeat.timing_step():
                peers.share(runner.adapter_loader.advance(SwapOrder(**message)))
            continue
        with heartbeat.timing_step():
            runner.launch(*reader.read(message))
            samples = runner.collect()
        transfers = peers.start_sending(samples, [0]) if answers else []


def _leave(message: str, cause: Exception | None = None) -> NoReturn:
    logger.error("%s", message, exc_info=cause)
    os._exit(1)
