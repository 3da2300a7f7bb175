"""Computes the logprobs of prompt tokens from a step's hidden states.

The logits of a whole chunk would take gigabytes, so they are computed and read back a few rows at a time.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.models.decoder import Decoder
from npu_runtime.platforms.platform import Platform
from npu_runtime.runner.batch import Batch, ScoresByRow
from npu_runtime.runner.limits import Limits
from npu_runtime.runner.results import read_scores
from npu_runtime.runner.staging import Staged
from npu_runtime.step import TOKEN_COLUMN, SamplingOptions, Step

# Each slice reads all the weights of the logit head, so smaller ones would take longer than the prefill.
_MIN_SLICE_ROWS = 16


class _Target(NamedTuple):
    """A prompt token to score."""

    token_id: int
    hidden_row: int  # the step's token before it, whose logits predict it
    batch_row: int


class PromptScorer:
    """All ranks of a replica make the same calls, since the logits are gathered from them."""

    def __init__(self, platform: Platform, model: Decoder, limits: Limits) -> None:
        self._ops = platform.ops
        self._model = model
        self._max_logprobs = limits.max_logprobs
        # Sampling needs the memory for a row of logits for each seat anyway.
        self._slice_rows = min(max(limits.max_num_seqs, _MIN_SLICE_ROWS), limits.max_num_batched_tokens)
        shapes = dict.fromkeys(("token_ids", "hidden_rows", "num_logprobs"), (self._slice_rows,))
        self._inputs = Staged(platform, torch.int32, shapes)

    def score(self, batch: Batch, step: Step, hidden: Tensor) -> ScoresByRow:
        """Waits for the device. A token whose logits are not finite gets an empty list."""
        scores: ScoresByRow = {}
        for count, targets in _targets_by_count(batch, step).items():
            # A device's top-k may refuse a k of zero.
            width = max(count, 1)
            for first in range(0, len(targets), self._slice_rows):
                part = targets[first : first + self._slice_rows]
                result = self._report(part, width, step, hidden).cpu().tolist()
                for target, columns in zip(part, result, strict=True):
                    own = read_scores(columns, count, width) if columns[TOKEN_COLUMN] >= 0 else []
                    scores.setdefault(target.batch_row, []).append(own)
        return scores

    def rehearse(self, step: Step, hidden: Tensor) -> None:
        """For the profile run: takes the memory of the largest slice."""
        self._report([_Target(0, 0, 0)] * self._slice_rows, max(self._max_logprobs, 1), step, hidden)

    def _report(self, targets: list[_Target], width: int, step: Step, hidden: Tensor) -> Tensor:
        """Reports the targets as if they had been sampled, each with the `width` likeliest tokens."""
        rows = len(targets)
        host = self._inputs.host
        host["token_ids"][:rows] = [target.token_id for target in targets]
        host["hidden_rows"][:rows] = [target.hidden_row for target in targets]
        host["num_logprobs"][:rows] = width
        self._inputs.upload()
        device = {name: tensor[:rows] for name, tensor in self._inputs.device.items()}
        logits = self._model.logits(self._ops.select_rows(hidden, device["hidden_rows"]))
        # `report` reads no other fields.
        sampling = replace(
            step.sampling,
            num_logprobs=device["num_logprobs"],
            max_logprobs=width,
            options=SamplingOptions(scored=True),
        )
        return self._ops.report(logits, device["token_ids"], sampling)


def _targets_by_count(batch: Batch, step: Step) -> dict[int, list[_Target]]:
    """Prompts that ask for equally many likeliest tokens share their slices."""
    targets = defaultdict(list)
    for row, chunk in enumerate(batch.chunks, start=len(batch.decoding)):
        sequence = chunk.sequence
        offset = step.host_query_ends[row] - chunk.end
        for position in chunk.scored_positions:
            target = _Target(sequence.token_ids[position + 1], offset + position, row)
            targets[sequence.num_prompt_logprobs].append(target)
    return targets
