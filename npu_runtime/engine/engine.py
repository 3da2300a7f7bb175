"""The engine: schedule, run, and hand each token to its request."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from operator import add
from statistics import fmean
from typing import NamedTuple

from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.checkpoint.download import model_folder
from npu_runtime.config import EngineConfig
from npu_runtime.engine.block_pool import BlockPool
from npu_runtime.engine.intake import Intake
from npu_runtime.engine.matchers import MatcherPool
from npu_runtime.engine.pacer import Arrivals, Load, Pacer
from npu_runtime.engine.request import Request
from npu_runtime.engine.scheduler import Drafts, Scheduler
from npu_runtime.engine.speculator import Speculator
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.errors import NpuError, UnavailableError
from npu_runtime.moe.dispatch import describe_layout
from npu_runtime.runner.batch import Batch, Samples, ScoredToken, Sequence
from npu_runtime.runner.replicas import BeforeLoading, Replicas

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


class _Flight(NamedTuple):
    """A step that has been launched."""

    batches: list[Batch]
    load: Load
    prompt_tokens: int
    started: float


class Engine:
    """For one thread at a time, except `intake`, `stats` and `expert_tokens`."""

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint | None = None,
        before_loading: BeforeLoading | None = None,
    ) -> None:
        started = time.monotonic()
        checkpoint = checkpoint or Checkpoint(model_folder(config.model))
        self.tokenizer = Tokenizer(checkpoint.folder)
        self.tokenizer.check_fits(checkpoint.architecture.spec.vocab_size)
        self.replicas = Replicas(config, checkpoint, before_loading)
        self.runner = runner = self.replicas.runner
        limits = runner.limits
        self.intake = Intake(self.tokenizer, limits, checkpoint.eos_token_ids, config.seed)
        prefix_caching = config.enable_prefix_caching
        if prefix_caching and runner.states:
            logger.info("prefix caching is off: cache blocks do not hold this model's recurrent state")
            prefix_caching = False
        blocks = range(limits.padding_blocks, limits.padding_blocks + runner.num_blocks)
        self.seats = limits.max_num_seqs * config.data_parallel_size
        self._matchers = MatcherPool()
        self._schedulers = [
            Scheduler(
                BlockPool(blocks),
                limits.block_size,
                limits.max_num_seqs,
                limits.max_num_batched_tokens,
                prefix_caching,
                Drafts(limits.max_depth, limits.has_draft_head),
                self._matchers.held,
            )
            for _ in range(config.data_parallel_size)
        ]
        self._speculator = Speculator(config.speculative_config, runner)
        self._pacer, self._arrivals = Pacer(limits.max_num_batched_tokens), Arrivals()
        # On an asynchronous device, the step that runs between two calls of `step`.
        self._flight: _Flight | None = None
        # Set where nobody reads the streams, so that prompts are not paced.
        self.is_offline = False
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
            runner.platform.traits.describe_weights(),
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
            self.expert_tokens = list(map(add, self.expert_tokens, self.replicas.take_expert_load()))

    def add(self, request: Request) -> None:
        """To the replica that computes its prompt already, or else to the one with the fewest requests."""
        sequence, leader = request.sequence, request.sequence.leader
        scheduler = (
            self._scheduler_of[leader] if leader in self._scheduler_of else min(self._schedulers, key=len)
        )
        awaits_leader = leader is not None and leader in self._requests and not leader.num_generated
        self._arrivals.add(leader if awaits_leader else None, is_first=not self._requests)
        self._requests[sequence], self._scheduler_of[sequence] = request, scheduler
        scheduler.add(sequence, request.priority)

    def remove(self, request: Request) -> None:
        """Frees what the request holds. Does nothing if it has ended."""
        sequence = request.sequence
        if self._requests.pop(sequence, None):
            # Only tokens that the model has read without harm are offered to others as drafts.
            answer = [] if request.error else sequence.token_ids[sequence.prompt_len : -1]
            self.runner.proposer.finish(sequence, answer)
            self._scheduler_of.pop(sequence).remove(sequence)
            self._arrivals.end_prompt(sequence)
            self._matchers.drop(sequence)

    def step(self) -> list[Request]:
        """Completes one batch on each replica. Returns the requests that have new output or have failed.

        On an asynchronous device the next may be running by then, which hides the work on this one's text.
        """
        if failed := self._matchers.release():
            return [self._fail(request, _error_of(cause)) for request, cause in failed]
        self._arrivals.count_step()
        flight, self._flight = self._flight, None
        batches, load = (flight.batches, flight.load) if flight else self._schedule()
        if self._matchers.held and not any(batches):
            self._matchers.await_any()
            return []
        try:
            samples = self._complete(flight or self._launch(batches, load, self._speculator.prepare(batches)))
        except UnavailableError as loss:
            return [self._fail(request, loss) for request in list(self._requests.values())]
        except Exception as cause:
            logger.exception("a step failed")
            return self._fail_all(batches, NpuError(f"the engine failed in a step of this request: {cause}"))
        advanced: list[Request] = []
        try:
            for scheduler, batch, own in zip(self._schedulers, batches, samples, strict=True):
                advanced += self._advance(scheduler, batch, own)
        except KeyboardInterrupt:
            # Some sequences have their new token by now, and not yet their new position.
            self._fail_all(batches, NpuError("a step of this request was interrupted"))
            raise
        self._speculator.record([own.token_ids for own in samples])
        return advanced

    def _load(self) -> Load:
        streams = sum([len(scheduler.streams()) for scheduler in self._schedulers])
        prompts = len(self._requests) - streams - len(self._matchers.held)
        return self._arrivals.load(streams, prompts, self.is_offline)

    def _schedule(self) -> tuple[list[Batch], Load]:
        load = self._load()
        allowance = self._pacer.allowance(load)
        return [scheduler.schedule(allowance) for scheduler in self._schedulers], load

    def _launch(self, batches: list[Batch], load: Load, depth: int) -> _Flight:
        # A chunk of one token fits a graph, as if it decoded.
        prompts = [each.num_tokens - len(each.decoding) for each in batches if each.num_tokens > len(each)]
        flight = _Flight(batches, load, max(prompts, default=0), time.perf_counter())
        self._pacer.count(load, flight.prompt_tokens)
        self.replicas.launch(batches, depth)
        return flight

    def _complete(self, flight: _Flight) -> list[Samples]:
        """Prepares the next step while this one runs, and launches it as soon as it has its tokens."""
        try:
            following = self._schedule_ahead(flight.batches) if self.runner.platform.is_asynchronous else []
            # By replica, the row of this step that samples the token of each row of the next.
            sources = list(map(_rows_in, flight.batches, following))
            if following:
                self.replicas.prepare(following)
        finally:
            samples = self.replicas.collect()
        self._pacer.record(flight.load, flight.prompt_tokens, time.perf_counter() - flight.started)
        for batch, rows, (token_ids, _) in zip(following, sources, samples, strict=False):
            batch.token_ids = [token_ids[row][0] for row in rows]
            if min(batch.token_ids, default=0) < 0:
                # Such a request is about to fail, so any valid token will do.
                batch.token_ids = [max(token_id, 0) for token_id in batch.token_ids]
        # A sequence that stops now computes one row in vain, but no step is run for such rows alone.
        if any(map(_goes_on, following)):
            self._flight = self._launch(following, self._load(), 0)
        return samples

    def _schedule_ahead(self, running: list[Batch]) -> list[Batch]:
        """Only a replay follows this way: launching an eager step would hold back the tokens of this one."""
        is_eager = (running[0] or self.runner.in_lockstep) and not self.runner.has_replayed
        if is_eager or self._speculator.depth or any(batch.chunks for batch in running):
            return []
        allowance, batches = self._pacer.allowance(self._load()), []
        for scheduler in self._schedulers:
            batch = scheduler.schedule_ahead(allowance)
            if batch is None:
                return []
            batches.append(batch)
        return batches if any(batches) and self._speculator.rests() else []

    def _advance(self, scheduler: Scheduler, batch: Batch, samples: Samples) -> list[Request]:
        requests, (token_ids, scores), advanced, ended = self._requests, samples, [], []
        sampled = [*enumerate(batch.decoding)]
        for row, chunk in enumerate(batch.chunks, start=len(sampled)):
            # Any chunk may fail, and then its blocks are of no use to this request or a later one.
            is_finite = token_ids[row][0] >= 0
            if chunk.samples or not is_finite:
                sampled.append((row, chunk.sequence))
                self._arrivals.end_prompt(chunk.sequence)
            if is_finite:
                scheduler.mark_computed(chunk)
        for row, sequence in sampled:
            # It may have stopped, or been cancelled, since this step was launched.
            if request := requests.get(sequence):
                own = token_ids[row]
                try:
                    if len(own) > 1 or own[0] < 0 or row in scores or request.matcher:
                        self._append_each(request, own, scores.get(row))
                    else:
                        request.append(own[0], None)
                except (KeyboardInterrupt, SystemExit):
                    raise
                except BaseException as cause:  # a panic in a library's Rust code is no Exception
                    self._fail(request, _error_of(cause))
                advanced.append(request)
                if request.ended:
                    ended.append(request)
        scheduler.mark_decoded()
        for request in ended:
            self.remove(request)
        return advanced

    def _append_each(
        self, request: Request, token_ids: list[int], scores: list[list[ScoredToken]] | None
    ) -> None:
        """Removes from `token_ids` those that the request's constraints rule out."""
        for place, token_id in enumerate(token_ids):
            if token_id < 0:
                self._retry_or_fail(request)
                return
            if place and not request.keeps_free_sample(token_id):
                del token_ids[place:]
                return
            request.append(token_id, scores[place] if scores else None)
            if request.ended:
                return
            if request.matcher:
                self._matchers.follow(request)

    def _retry_or_fail(self, request: Request) -> None:
        """For logits that are not finite. A draft may be to blame, and a step that recomputes has none."""
        if self._speculator.depth:
            self._scheduler_of[request.sequence].preempt(request.sequence)
        else:
            self._fail(request, NpuError("the model's logits for this request are not finite"))

    def _fail_all(self, batches: list[Batch], error: NpuError) -> list[Request]:
        requests = [self._requests.get(sequence) for batch in batches for sequence in batch.sequences]
        return [self._fail(request, error) for request in requests if request]

    def _fail(self, request: Request, error: NpuError) -> Request:
        request.fail(error)
        self.remove(request)
        return request


def _error_of(cause: BaseException) -> NpuError:
    if isinstance(cause, NpuError):
        return cause
    logger.error("a token could not be added to its answer", exc_info=cause)
    return NpuError(f"the engine failed on this request's answer: {cause}")


def _rows_in(running: Batch, following: Batch) -> Iterable[int]:
    if following.decoding == running.decoding:
        return range(len(running))
    rows = {sequence: row for row, sequence in enumerate(running.decoding)}
    return [rows[sequence] for sequence in following.decoding]


def _goes_on(batch: Batch) -> bool:
    pairs = zip(batch.decoding, batch.token_ids, strict=True)
    return any(token_id not in sequence.stop_token_ids for sequence, token_id in pairs)
