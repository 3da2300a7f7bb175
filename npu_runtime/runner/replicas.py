"""All the runners of an engine, as rank 0 sees them. Each data-parallel replica takes a batch of its own."""

import os
import weakref
from collections.abc import Callable

from npu_runtime.config import EngineConfig
from npu_runtime.distributed import peers
from npu_runtime.distributed.team import Team
from npu_runtime.errors import UnavailableError
from npu_runtime.models.checkpoint import Checkpoint
from npu_runtime.runner.batch import Batch, Samples
from npu_runtime.runner.messages import BatchWriter, read_samples_message
from npu_runtime.runner.runner import Runner
from npu_runtime.speculation.head_files import find_head


class Replicas:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._team: Team | None = None
        own = config.on_device(0)
        if config.world_size == 1:
            self.runner = Runner(own, checkpoint)
            return
        # Refused here, before any worker starts.
        checkpoint.architecture.shape(config)
        self._tp_size = config.tensor_parallel_size
        self._writers = [BatchWriter() for _ in range(config.data_parallel_size)]
        self._active: list[int] = []
        self._team = Team(_for_workers(config, checkpoint))
        with self._team.assembling():
            self.runner = Runner(own, checkpoint)
        self._close = weakref.finalize(self, self._team.close)

    def prepare(self, batches: list[Batch]) -> None:
        """Workers learn of a batch only at its launch, so with several ranks nothing is gained before it."""
        if self._team is None:
            self.runner.prepare(batches[0])

    def launch(self, batches: list[Batch], depth: int) -> None:
        """This and `collect` raise UnavailableError for good once a rank is lost."""
        if self._team is None:
            self.runner.launch(batches[0], depth)
            return
        # Replicas that share experts all take part in every step, with padding if they are idle.
        self._active = [replica for replica, batch in enumerate(batches) if batch or self.runner.in_lockstep]
        with self._team.stepping():
            transfers = []
            for replica in self._active:
                workers = range(max(replica * self._tp_size, 1), (replica + 1) * self._tp_size)
                if workers:
                    message = self._writers[replica].write(batches[replica], depth)
                    transfers += peers.start_sending(message, workers)
            if 0 in self._active:
                self.runner.launch(batches[0], depth)
            for transfer in transfers:
                transfer.wait()

    def collect(self) -> list[Samples]:
        """Of each replica's batch."""
        if self._team is None:
            return [self.runner.collect()]
        samples = [Samples([], {}) for _ in self._writers]
        with self._team.stepping():
            for replica in self._active:
                samples[replica] = (
                    read_samples_message(peers.receive(replica * self._tp_size))
                    if replica
                    else self.runner.collect()
                )
        return samples

    def on_loss(self, action: Callable[[UnavailableError], None]) -> None:
        """Calls `action` when a rank is lost, from any thread, even while a step is blocked."""
        if self._team:
            self._team.on_loss = action
            if self._team.loss:
                action(self._team.loss)

    def close(self) -> None:
        if self._team:
            self._close()


def _for_workers(config: EngineConfig, checkpoint: Checkpoint) -> EngineConfig:
    """They have another working directory, and maybe another encoding of file names."""

    def locate(name: str) -> str:
        folder = checkpoint.folder if name == config.model else find_head(name).folder
        return os.fsencode(folder).decode(errors="replace")

    return config.with_folders(locate)
