"""Checks of a loaded engine: its graphs against eager steps, and its speed."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from npu_runtime.config import EngineConfig
from npu_runtime.engine.engine import Engine
from npu_runtime.llm import LLM
from npu_runtime.runner.runner import Graph, PiecewiseGraph, Runner
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.step import LOGPROB_COLUMN, TOKEN_COLUMN, SamplingOptions, Step

# A compiled graph may round differently, and flip a close choice. A stale length or address does far more.
_LOGPROB_TOLERANCE = 0.25
_LEAST_AGREEMENT = 0.85
_VARIANTS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
    {"temperature": 0, "repetition_penalty": 1.2, "logprobs": 0},
)
_PROMPT = "The quick brown fox jumps over the lazy dog, and then "
_TIMED_STEPS = 32
_COMPARED_PREFILLS = 12


class Subject(LLM):
    """With its engine in view, which the public class keeps to itself."""

    def __init__(self, config: EngineConfig, engine: Engine) -> None:
        self.engine = engine
        super().__init__(config)

    def _create_engine(self, config: EngineConfig) -> Engine:
        return self.engine


def compare_graph_with_eager(llm: Subject, lora_name: str | None = None) -> tuple[bool, str]:
    """Repeats each replay eagerly on the same inputs, for each sampling variant and for prefills.

    With `lora_name`, that adapter shares the batches with requests that have none.
    """
    runner, limits = llm.engine.runner, llm.engine.runner.limits
    if not runner.graphs and not runner.piecewise_graphs:
        return True, "skipped, since graphs are off"
    # By sampling variant. The piecewise graphs count as one more, under None.
    agreements: defaultdict[SamplingOptions | None, list[bool]] = defaultdict(list)

    def replay_and_compare(graph: Graph | PiecewiseGraph, step: Step) -> Tensor:
        variant = step.sampling.options if isinstance(graph, Graph) else None
        # A step advances the recurrent state, so the second must start from a copy.
        tables = [table for state in runner.caches.states for table in (state.window, state.matrices)]
        before = [table.index_select(0, step.state_slots) for table in tables]
        replayed = graph.replay(step).cpu().clone()
        for table, rows in zip(tables, before, strict=True):
            runner.platform.ops.write_rows(table, step.state_slots, rows)
        same = (replayed - runner.forward(step).cpu()).abs() <= _LOGPROB_TOLERANCE
        scored = (step.sampling.num_logprobs.cpu() >= 0).tolist()
        # Of each sequence that is no padding, the first row, which no draft can change.
        width = 1 + step.depth
        contexts = step.host_context_lens[: len(step.host_context_lens) - step.num_prefills]
        for row in (row * width for row, context in enumerate(contexts) if context > width):
            columns = (LOGPROB_COLUMN if scored[row] else TOKEN_COLUMN) + 1
            agreements[variant].append(bool(same[row, :columns].all()))
        return replayed

    prompt = llm.engine.tokenizer.encode(_PROMPT * 30)
    # The longest crosses into a new block while it decodes, and the batch shrinks as the others end.
    longest = min(len(prompt), max(limits.block_size, 16) - 4, limits.max_model_len - 2)
    prompts = [prompt[: max(longest // part, 1)] for part in (4, 1, 2)]
    whole = [replace(each, replay=partial(replay_and_compare, each)) for each in runner.graphs]
    piecewise = [replace(each, replay=partial(replay_and_compare, each)) for each in runner.piecewise_graphs]
    with _using(runner, whole, piecewise):
        for keys in _VARIANTS:
            params = partial(SamplingParams, ignore_eos=True, seed=0, **keys)
            each = [params(max_tokens=5), params(max_tokens=12, lora_name=lora_name), params(max_tokens=8)]
            llm.generate(prompts, each, use_tqdm=False)
        for prefill in _prefills_for(runner, prompt):
            first_token = SamplingParams(temperature=0, max_tokens=1, logprobs=0, lora_name=lora_name)
            llm.generate(prefill, first_token, use_tqdm=False)
    worst = min((sum(each) / len(each) for each in agreements.values()), default=0)
    return (
        worst >= _LEAST_AGREEMENT,
        f"{worst:.0%} of tokens agree in the worst of {len(agreements)} variants",
    )


def _prefills_for(runner: Runner, text: list[int]) -> Iterator[list[list[int]]]:
    """Batches of prompts that nearly fill a piecewise graph each, from the smallest graph to the largest."""
    # A prompt of one token would replay a decode graph.
    sizes = [graph.size for graph in runner.piecewise_graphs if graph.size > 1]
    for turn in range(_COMPARED_PREFILLS if sizes else 0):
        size = sizes[turn * (len(sizes) - 1) // (_COMPARED_PREFILLS - 1)]
        count = min(size // 2, runner.limits.max_num_seqs, 3)
        length = min(max((size - 1) // count, 2), runner.limits.max_model_len - 1)
        yield [text[turn + first :][:length] for first in range(count)]


def measure_speed(llm: Subject, also_eagerly: bool) -> tuple[bool, str]:
    def rate(streams: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=_TIMED_STEPS, ignore_eos=True)
        started = time.perf_counter()
        completions = llm.generate([[0]] * streams, params, use_tqdm=False)
        return sum(len(each.token_ids) for each in completions) / (time.perf_counter() - started)

    streams = min(llm.engine.runner.limits.max_num_seqs, 16)
    detail = f"{rate(1):.0f} tokens/s at 1 stream, {rate(streams):.0f} at {streams}"
    if not also_eagerly:
        return True, detail
    with _using(llm.engine.runner, graphs=[], piecewise_graphs=[]):
        return True, f"{detail}; {rate(1):.0f} at 1 stream without graphs"


@contextmanager
def _using(runner: Runner, graphs: list[Graph], piecewise_graphs: list[PiecewiseGraph]) -> Iterator[None]:
    usual_graphs = runner.graphs
    usual_piecewise_graphs = runner.piecewise_graphs
    runner.graphs = graphs
    runner.piecewise_graphs = piecewise_graphs
    try:
        yield
    finally:
        runner.graphs = usual_graphs
        runner.piecewise_graphs = usual_piecewise_graphs
