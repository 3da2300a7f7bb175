"""Runs steps on one rank's model: as one graph or in pieces where those fit, and otherwise eagerly.

A batch passes through once. `seats` and `buffers` turn it into a Step, `forward` or a graph computes that,
and `results` reads the tokens back. `startup.py` makes a Runner.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from npu_runtime.distributed import peers
from npu_runtime.models.decoder import Decoder, States
from npu_runtime.moe.dispatch import DispatchPlan
from npu_runtime.moe.load import ExpertLoad
from npu_runtime.platforms.platform import Forward, Platform
from npu_runtime.runner.batch import Batch, Chunk, ResetPage, Samples, ScoresByRow
from npu_runtime.runner.buffers import PeerSizes, StepBuffers, StepShape, describe_step
from npu_runtime.runner.caches import Caches
from npu_runtime.runner.limits import Limits
from npu_runtime.runner.prompt_scores import PromptScorer
from npu_runtime.runner.results import read_samples
from npu_runtime.runner.seats import Seating, Seats
from npu_runtime.speculation.proposer import HeadProposer
from npu_runtime.step import EVERY_OPTION, Purpose, SamplingOptions, Step

if TYPE_CHECKING:
    from npu_runtime.runner.adapter_loader import AdapterLoader
    from npu_runtime.runner.tower_runner import TowerRunner


class LoadedModel(NamedTuple):
    """One rank's weights, on their platform."""

    platform: Platform
    decoder: Decoder
    head: HeadProposer | None
    dispatch: DispatchPlan
    expert_load: ExpertLoad
    # Whether replicas share experts, and so must all take part in every step.
    in_lockstep: bool


class Computed(NamedTuple):
    """A step as far as the model's last norm."""

    token_ids: Tensor  # with the drafts
    states: States
    has_only_sampled_rows: bool = False  # whether `states` leaves out the other tokens


@dataclass(frozen=True)
class Graph:
    size: int
    depth: int
    options: SamplingOptions | None  # None if sampling runs eagerly after the graph
    buffers: StepBuffers
    replay: Forward


@dataclass(frozen=True)
class PiecewiseGraph:
    """It serves any step of up to `size` tokens, which needs no buffers of the graph's."""

    size: int
    replay: Forward
    compute: Callable[[Step], Computed]  # the replay without its sampling


class _Prepared(NamedTuple):
    batch: Batch
    seating: Seating
    buffers: StepBuffers
    step: Step
    graph: Graph | PiecewiseGraph | None


class Runner:
    def __init__(
        self,
        model: LoadedModel,
        limits: Limits,
        caches: Caches,
        tower: "TowerRunner | None" = None,
        tower_absence: str = "",
    ) -> None:
        """`tower_absence` says why a model that has a vision tower runs without it."""
        self.tower = tower
        self.tower_absence = tower_absence
        self.platform = model.platform
        self.model = model.decoder
        self.head = model.head
        self.dispatch = model.dispatch
        self.in_lockstep = model.in_lockstep
        self.limits = limits
        self.caches = caches
        self.seats = Seats(model.platform, limits)
        self.prompt_scorer = PromptScorer(model.platform, model.decoder, limits)
        # Each depth's graphs are in ascending order of size.
        self.graphs: list[Graph] = []
        self.piecewise_graphs: list[PiecewiseGraph] = []
        # The replayed steps include the piecewise ones.
        self.replayed_steps = 0
        self.piecewise_steps = 0
        self.eager_steps = 0
        # Whether the last step was one whole graph, which takes the host almost no time to launch.
        self.has_replayed = False
        # Whether the last step was a whole graph's first replay, whose time may include the capture.
        self.was_first_replay = False
        self._replayed_buffers: set[StepBuffers] = set()
        self._ops = model.platform.ops
        self._expert_load = model.expert_load
        self._prepared: _Prepared | None = None
        self._await_upload: Callable[[], object] | None = None

    @cached_property
    def adapter_loader(self) -> "AdapterLoader":
        # Imported here, since most engines have no adapters.
        from npu_runtime.runner.adapter_loader import AdapterLoader

        assert self.model.lora
        with self.platform.activate():
            return AdapterLoader(self.platform, self.model.lora)

    def prepare(self, batch: Batch) -> None:
        """Does most of `launch` ahead, for a batch without drafts, while the step before it is in flight."""
        with self.platform.activate():
            if self._await_upload:
                self._await_upload()
            # If the step in flight fails, `collect` erases its blocks. They must still be blocks then.
            commands = batch.cache_commands
            if commands and not any(isinstance(command, ResetPage) for command in commands):
                self.caches.carry_out(commands)
            self._prepared = self._prepare(batch, 0)

    def launch(self, batch: Batch, depth: int) -> None:
        """Starts a step with `depth` drafts in each decoding row. The last one must have been collected."""
        prepared = self._prepared
        self._prepared = None
        with self.platform.activate():
            if batch.cache_commands:
                self.caches.carry_out(batch.cache_commands)
            if prepared is None or prepared.batch is not batch:
                prepared = self._prepare(batch, depth)
            _, seating, buffers, step, graph = prepared
            buffers.upload(batch)
            self.has_replayed = isinstance(graph, Graph)
            self.was_first_replay = self.has_replayed and buffers not in self._replayed_buffers
            if self.was_first_replay:
                self._replayed_buffers.add(buffers)
            # Only a whole graph's buffers are written again.
            self._await_upload = self.platform.fence() if self.has_replayed else None
            prompt_scores: ScoresByRow = {}
            if batch.scores_prompts:
                computed = graph.compute(step) if isinstance(graph, PiecewiseGraph) else self.compute(step)
                prompt_scores = self.prompt_scorer.score(batch, step, computed.states.hidden)
                result = self.sample(step, computed)
            else:
                result = graph.replay(step) if graph else self.platform.run_once(self.forward, step)
            self.replayed_steps += graph is not None
            self.piecewise_steps += isinstance(graph, PiecewiseGraph)
            self.eager_steps += graph is None
        self._launched = result, prompt_scores, seating, step

    def collect(self) -> Samples:
        """Waits for the step. A chunk has a real sample only if it ends its prefill.

        Any row may get NO_TOKEN. Its keys and values are then gone, so its sequence must end or start anew.
        """
        with self.platform.activate():
            result, prompt_scores, seating, step = self._launched
            del self._launched
            max_logprobs = self.limits.max_logprobs
            samples, failures = read_samples(result, seating, step, max_logprobs, prompt_scores)
            for row, place in failures.items():
                if row < len(samples.token_ids):
                    self.caches.erase(step, row, place)
            if failures and max(failures) >= len(samples.token_ids):
                self.caches.erase_padding()
            return samples

    def forward(self, step: Step) -> Tensor:
        """The whole step: draft, compute, sample and accept. A graph holds all of it, or only `compute`."""
        return self.sample(step, self.compute(step, self._may_skip_unsampled_rows(step)))

    def compute(self, step: Step, only_sampled_rows: bool = False) -> Computed:
        token_ids = self._begin_and_draft(step)
        taps = self.head.taps if self.head else ()
        wanted_rows = step.last_rows if only_sampled_rows else None
        states = self.model.forward(token_ids, step, self.caches.layers, taps, wanted_rows)
        self._expert_load.add_up()
        return Computed(token_ids, states, only_sampled_rows)

    def draft_alone(self, step: Step) -> Tensor:
        """The part of `compute` before the model, for a step whose model runs in pieces."""
        token_ids = self._begin_and_draft(step)
        self._expert_load.add_up()
        return token_ids

    def sample(self, step: Step, computed: Computed) -> Tensor:
        ops = self._ops
        sampling = step.sampling
        token_ids, states, has_only_sampled_rows = computed
        if step.num_prefills:
            token_ids = token_ids[: step.verified_tokens]
        if step.depth and sampling.options.penalised:
            places = step.history_places[: len(token_ids)] if step.num_prefills else step.history_places
            ops.write_rows(sampling.history.view(-1, 1), places, token_ids[:, None])
        samples_every_row = (step.depth and not step.num_prefills) or has_only_sampled_rows
        hidden = states.hidden if samples_every_row else ops.select_rows(states.hidden, step.last_rows)
        logits = self.model.logits(hidden)
        sampled = ops.sample(logits, sampling)
        guesses = self.head.observe(step, states, sampled, self.caches.head) if self.head else None
        accepted = ops.accept(token_ids, sampled, step.depth) if step.depth else sampled
        result = ops.report(logits, accepted, sampling)
        if guesses is None:
            return result
        self._expert_load.add_up()
        return ops.concat([result, guesses])

    def take_expert_load(self) -> list[int]:
        with self.platform.activate():
            return self._expert_load.take()

    def describe(
        self,
        chunks: list[Chunk],
        purpose: Purpose,
        depth: int = 0,
        options: SamplingOptions | None = EVERY_OPTION,
    ) -> Step:
        """A step of exactly these chunks, in buffers of its own."""
        return describe_step(self.seats, chunks, purpose, options, depth, self.caches.layout.windows)

    def create_buffers(self, shape: StepShape, options: SamplingOptions | None) -> StepBuffers:
        return StepBuffers(self.seats, shape, options, self.caches.layout.windows)

    def _may_skip_unsampled_rows(self, step: Step) -> bool:
        """Whether the last layer may end with only the rows that are sampled, which shortens a prefill."""
        has_unsampled_rows = len(step.last_rows) < len(step.token_ids)
        head_reads_them = self.head is not None and self.head.reads_last_layer
        # Ranks that send each other tokens have agreed on one count for all layers.
        exchanges_tokens = self.in_lockstep or self.dispatch.ep_size > 1
        adds_features = any(len(image.features) > len(self.model.spec.layers) for image in step.images)
        return has_unsampled_rows and not (head_reads_them or exchanges_tokens or adds_features)

    def _begin_and_draft(self, step: Step) -> Tensor:
        """Returns the tokens that the model computes."""
        self._ops.begin_step()
        self._expert_load.begin_step()
        # Pieces hold only the model. `draft_alone` does a head's part beside them.
        if self.head is None or step.cut:
            return step.token_ids
        token_ids = self.head.draft(step, self.caches.head) if step.draft_passes else step.token_ids
        self.head.read_tokens(token_ids, step, self.caches.head)
        return token_ids

    def _prepare(self, batch: Batch, depth: int) -> _Prepared:
        seating = self.seats.prepare(batch)
        rows = len(batch)
        tokens = batch.num_tokens + len(batch.decoding) * depth
        options = seating.options
        # A chunk of one token fits a whole graph, unless that has drafts, or its hidden state is needed for
        # prompt logprobs.
        has_images = self.tower is not None and batch.has_images
        has_chunks = bool(batch.chunks) if depth else tokens > rows
        has_prefill = has_chunks or batch.scores_prompts or has_images
        is_eager = has_images
        if self.in_lockstep:
            rows, tokens, any_prefill, any_images, *asked = peers.largest(
                [rows, tokens, has_prefill, has_images, *options]
            )
            is_eager = bool(any_images)
            has_prefill = bool(any_prefill)
            options = SamplingOptions(*map(bool, asked))
        graph = None if has_prefill else self._graph_for(rows, depth, options)
        buffers = graph.buffers if graph else self.create_buffers(StepShape.of(batch, depth), None)
        step = buffers.write(batch, seating, Purpose.SERVE, PeerSizes() if graph else PeerSizes(tokens, rows))
        self._ops.check_step(step, self.caches.kv[0].shape)
        if self.tower and has_images:
            step = self.tower.add_to(step, batch)
        replayed = None if is_eager else graph or self._piecewise_graph_for(tokens)
        if replayed is None and self.limits.max_loras and not batch.has_adapters:
            # Unlike a graph, an eager step can leave out the work for adapters.
            step = replace(step, adapter_slots=None, sampled_adapter_slots=None)
        return _Prepared(batch, seating, buffers, step, replayed)

    def _graph_for(self, size: int, depth: int, options: SamplingOptions) -> Graph | None:
        """The smallest graph that has exactly these options, or whose variant serves every batch."""
        suitable = (options, self.platform.traits.graph_variants[-1])
        fitting = (graph for graph in self.graphs if graph.depth == depth and graph.size >= size)
        return next((graph for graph in fitting if graph.options in suitable), None)

    def _piecewise_graph_for(self, tokens: int) -> PiecewiseGraph | None:
        return next((graph for graph in self.piecewise_graphs if graph.size >= tokens), None)
