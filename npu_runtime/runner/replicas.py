"""All the runners of an engine, as rank 0 sees them. Each data-parallel replica takes a batch of its own."""

import os
import weakref
from collections.abc import Callable

from npu_runtime.config import EngineConfig
from npu_runtime.distributed import peers
from npu_runtime.distributed.team import Team
from npu_runtime.errors import UnavailableError
from npu_runtime.models.checkpoint import Checkpoint
from npu_runtime.models.tensor_files import head_folder
from npu_runtime.runner.batch import Chunk, Sample
from npu_runtime.runner.messages import BatchWriter, read_samples_message
from npu_runtime.runner.runner import Runner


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
        folders = config.model_copy(update={"model": str(checkpoint.folder)}).with_folders(_spell_for_workers)
        self._team = Team(folders)
        with self._team.assembling():
            self.runner = Runner(own, checkpoint)
        self._close = weakref.finalize(self, self._team.close)

    def run(self, batches: list[list[Chunk]], depth: int) -> list[list[Sample]]:
        """The samples of each chunk in order. Raises UnavailableError for good once a rank is lost."""
        if self._team is None:
            return self.runner.run(batches[0], depth)
        # Replicas that share experts all take part in every step, with padding if they are idle.
        active = [replica for replica, chunks in enumerate(batches) if chunks or self.runner.in_lockstep]
        samples: list[list[Sample]] = []
        with self._team.stepping():
            transfers = []
            for replica in active:
                workers = range(max(replica * self._tp_size, 1), (replica + 1) * self._tp_size)
                transfers += peers.start_sending(
                    [self._writers[replica].write(batches[replica]), depth], workers
                )
            for replica in active:
                samples += (
                    read_samples_message(peers.receive(replica * self._tp_size))
                    if replica
                    else self.runner.run(batches[0], depth)
                )
            for transfer in transfers:
                transfer.wait()
        return samples

    def on_loss(self, action: Callable[[UnavailableError], None]) -> None:
        """Calls `action` when a rank is lost, from any thread, even while `run` is blocked."""
        if self._team:
            self._team.on_loss = action
            if self._team.loss:
                action(self._team.loss)

    def close(self) -> None:
        if self._team:
            self._close()


def _spell_for_workers(model: str) -> str:
    """They have another working directory, and maybe another encoding of file names."""
    return os.fsencode(head_folder(model)).decode(errors="replace")
