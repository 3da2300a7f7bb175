"""What a lookup gains a model of experts, beside the bound that the weights read by its steps give."""

import argparse
import sys
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.model_work import ModelWork, find_parts, held_bytes
from benchmarks.speculation import (
    PLAIN,
    add_trial_arguments,
    decode,
    plan_trials,
    speed_up,
    table_rows_of,
    without_loops,
)
from benchmarks.workloads import markdown_table
from npu_runtime import EngineConfig
from npu_runtime.engine.engine import Engine
from npu_runtime.engine.request import Request
from npu_runtime.platforms.operands import Experts


class Result(NamedTuple):
    """Of one answer. The bytes are in units of what a plain step reads."""

    plain_seconds: float
    seconds: float
    plain_steps: int
    steps: int
    bytes_read: float


class NotingEngine(Engine):
    """Notes the positions that each decode step of its one request verifies."""

    def add(self, request: Request) -> None:
        self.sequence = request.sequence
        self.verified: list[slice] = []
        super().add(request)

    def step(self) -> list[Request]:
        is_decoding = self.sequence.num_generated > 0
        first = len(self.sequence.token_ids) - 1
        advanced = super().step()
        if is_decoding:
            self.verified.append(slice(first, first + 1 + self.speculator.depth))
        return advanced


def bytes_read(work: ModelWork, routes: Tensor, verified: list[slice]) -> float:
    """`routes` is [layers, tokens, top_k]. A rejected draft counts as the right token in its place would."""
    experts = next(find_parts(work.model, (Experts,)))
    expert_share = held_bytes(experts) / experts.total / work.token_bytes()
    further = sum(len(layer[rows].unique()) - work.top_k for rows in verified for layer in routes)
    return len(verified) + further * expert_share


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_trial_arguments(parser)
    arguments = parser.parse_args()
    common = {"model": arguments.model, "max_model_len": 4096, "max_num_seqs": 1}
    plain = Engine(EngineConfig.model_validate(common))
    noting = NotingEngine(EngineConfig.model_validate(common | {"speculative_config": {"method": "auto"}}))
    work = ModelWork(plain.runner.model)
    if not work.top_k:
        parser.error(f"{arguments.model} has no experts")
    oracle = AutoModelForCausalLM.from_pretrained(arguments.model)
    rows: defaultdict[str, list[Result]] = defaultdict(list)
    trials = [each for each in plan_trials(arguments) if each.is_one_free_greedy_answer]
    for number, trial in enumerate(trials):
        print(f"trial {number + 1} of {len(trials)}", file=sys.stderr)
        timed = decode({PLAIN: plain, "auto": noting}, without_loops(plain, trial))
        output = oracle(
            torch.tensor([noting.sequence.token_ids]), output_router_logits=True, logits_to_keep=1
        )
        routes = torch.stack(output.router_logits).topk(work.top_k).indices
        seconds, steps = zip(*timed.values(), strict=True)
        result = Result(seconds[0], seconds[1], steps[0], steps[1], bytes_read(work, routes, noting.verified))
        rows[table_rows_of(trial)[-1]].append(result)

    table = []
    for row, results in rows.items():
        total = Result(*map(sum, zip(*results, strict=True)))
        gain = speed_up([each.plain_seconds for each in results], [each.seconds for each in results])
        bound = total.plain_steps / total.bytes_read
        share = total.plain_seconds / total.seconds / bound
        tokens = total.plain_steps / total.steps
        table.append([row, str(len(results)), gain, f"{tokens:.2f}", f"{bound:.2f}", f"{share:.0%}"])
    print(
        markdown_table(["", "trials", "Over plain decoding", "Tokens in a step", "Bound", "Reached"], table)
    )


if __name__ == "__main__":
    main()
