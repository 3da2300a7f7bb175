"""The engine: schedule, run, and hand each token to its request."""

import logging
import time
from dataclasses import dataclass
from itertools import chain
from operator import add
from statistics import fmean

from npu_runtime.config import EngineConfig
from npu_runtime.engine.block_pool import BlockPool
from npu_runtime.engine.intake import Intake
from npu_runtime.engine.request import Request
from npu_runtime.engine.scheduler import Drafts, Scheduler
from npu_runtime.engine.speculator import Speculator
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.errors import NpuError, UnavailableError
from npu_runtime.models.checkpoint import Checkpoint
from npu_runtime.models.download import model_folder
from npu_runtime.moe.dispatch import describe_layout
from npu_runtime.runner.batch import Chunk, Sample, Sequence
from npu_runtime.runner.replicas import Replicas

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stats:
    replayed_steps: int
    eager_steps: int
    preemptions: int
    prefix_hit_tokens: int
    drafted_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()
    depth: int = 0
    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0
    prefix_query_tokens: int = 0

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by_position)


class Engine:
    """For one thread at a time, except `intake`, `stats` and `expert_tokens`."""

    def __init__(self, config: EngineConfig) -> None:
        started = time.monotonic()
        checkpoint = Checkpoint(model_folder(config.model))
        self.tokenizer = Tokenizer(checkpoint.folder)
        self.replicas = Replicas(config, checkpoint)
        self.runner = runner = self.replicas.runner
        limits = runner.limits
        self.intake = Intake(self.tokenizer, limits, checkpoint.eos_token_ids, config.seed)
        prefix_caching = config.enable_prefix_caching
        if prefix_caching and runner.states:
            logger.info("prefix caching is off: cache blocks do not hold this model's recurrent state")
            prefix_caching = False
        blocks = range(limits.padding_blocks, limits.padding_blocks + runner.num_blocks)
        self._schedulers = [
            Scheduler(
                BlockPool(blocks),
                limits.block_size,
                limits.max_num_seqs,
                limits.max_num_batched_tokens,
                prefix_caching,
                Drafts(limits.max_depth, limits.has_draft_head),
            )
            for _ in range(config.data_parallel_size)
        ]
        self._speculator = Speculator(config.speculative_config, runner)
        # What the profile run and the captures routed does not count.
        self.expert_tokens = [0] * len(runner.take_expert_load())
        self._requests: dict[Sequence, Request] = {}
        self._scheduler_of: dict[Sequence, Scheduler] = {}
        if config.world_size > 1:
            logger.info("%s", describe_layout(config, runner.dispatch))
        logger.info(
            "loaded on %s in %.1f s: %s, max_model_len %d, a KV cache of %d tokens, %d decode graphs",
            runner.platform.describe(),
            time.monotonic() - started,
            str(runner.platform.ops.dtype).removeprefix("torch."),
            limits.max_model_len,
            runner.num_blocks * limits.block_size,
            len(runner.graphs),
        )

    @property
    def has_work(self) -> bool:
        return bool(self._requests)

    @property
    def stats(self) -> Stats:
        return Stats(
            self.runner.replayed_steps,
            self.runner.eager_steps,
            sum(scheduler.preemptions for scheduler in self._schedulers),
            sum(scheduler.prefix_hit_tokens for scheduler in self._schedulers),
            self._speculator.drafted_tokens,
            tuple(self._speculator.accepted_by_position),
            self._speculator.depth,
            sum(len(scheduler.running) for scheduler in self._schedulers),
            sum(len(scheduler.waiting) for scheduler in self._schedulers),
            fmean(scheduler.cache_usage for scheduler in self._schedulers),
            sum(scheduler.prefix_query_tokens for scheduler in self._schedulers),
        )

    def collect_expert_load(self) -> None:
        """Brings `expert_tokens` up to date. That waits for the device, so it is no part of a step."""
        if self.expert_tokens:
            self.expert_tokens = list(map(add, self.expert_tokens, self.runner.take_expert_load()))

    def add(self, request: Request) -> None:
        """To the replica that computes its prompt already, or else to the one with the fewest requests."""
        sequence, leader = request.sequence, request.sequence.leader
        scheduler = (
            self._scheduler_of[leader] if leader in self._scheduler_of else min(self._schedulers, key=len)
        )
        self._requests[sequence], self._scheduler_of[sequence] = request, scheduler
        scheduler.add(sequence)

    def remove(self, request: Request) -> None:
        """Frees what the request holds. Does nothing if it has ended."""
        sequence = request.sequence
        if self._requests.pop(sequence, None):
            self.runner.proposer.finish(sequence, sequence.token_ids[sequence.prompt_len :])
            self._scheduler_of.pop(sequence).remove(sequence)

    def step(self) -> list[Request]:
        """Runs one batch on each replica. Returns the requests that have new output or have failed."""
        batches = [scheduler.schedule() for scheduler in self._schedulers]
        chunks = list(chain(*batches))
        try:
            samples = self.replicas.run(batches, self._speculator.prepare(batches))
        except UnavailableError as loss:
            return [self._fail(request, loss) for request in list(self._requests.values())]
        except Exception as cause:
            logger.exception("a step failed")
            error = NpuError(f"the engine failed in a step of this request: {cause}")
            return [self._fail(self._requests[chunk.sequence], error) for chunk in chunks]
        advanced = []
        for chunk, own in zip(chunks, samples, strict=True):
            if chunk.samples:
                advanced.append(self._advance(chunk, own))
            else:
                self._scheduler_of[chunk.sequence].mark_computed(chunk)
        self._speculator.record(samples)
        return advanced

    def _advance(self, chunk: Chunk, samples: list[Sample]) -> Request:
        """Removes from `samples` those that the request's constraints rule out."""
        sequence, request = chunk.sequence, self._requests[chunk.sequence]
        for place, (token_id, scores) in enumerate(samples):
            if token_id is None:
                return self._fail(request, NpuError("the model's logits for this request are not finite"))
            if place and not request.keeps_free_sample(token_id):
                del samples[place:]
                break
            request.append(token_id, scores)
            if request.ended:
                break
        self._scheduler_of[sequence].mark_computed(chunk._replace(end=len(sequence.token_ids) - 1))
        if request.ended:
            self.remove(request)
        return request

    def _fail(self, request: Request, error: NpuError) -> Request:
        request.error = error
        self.remove(request)
        return request
