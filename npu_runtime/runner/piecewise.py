"""Captures the model in pieces around attention, for the steps that no whole graph fits, such as prefills.

Such a step is described exactly as an eager one is. Its tokens are copied into padded inputs for the pieces,
while the cache, the recurrent state and sampling see only the real tokens.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from npu_runtime.models.decoder import States
from npu_runtime.runner.batch import Batch
from npu_runtime.runner.buffers import StepShape
from npu_runtime.runner.runner import Computed, PiecewiseGraph, Runner
from npu_runtime.runner.staging import ALIGNMENT
from npu_runtime.step import Cut, Purpose, Step


class PiecewiseModel:
    """A runner's model at these padded token counts, which share one set of inputs."""

    def __init__(self, runner: Runner, sizes: list[int]) -> None:
        self._runner = runner
        self._platform = runner.platform
        # Largest first, so that the smaller graphs fit into the memory that it leaves in the shared pool.
        self._sizes = sorted(sizes, reverse=True)
        largest = self._sizes[0]
        self._inputs = self._platform.ops.zeros((3, largest + -largest % ALIGNMENT), torch.int32)
        self._token_ids, self._positions, self._active = self._inputs
        # A padding row may keep the slot of an earlier step, since its result is thrown away.
        self._adapter_slots = (
            self._platform.ops.zeros((largest,), torch.int32) if runner.limits.max_loras else None
        )
        # The pieces read no other tensor of a step, so those of one padding row will do.
        self._template = runner.create_buffers(StepShape.of(Batch(), 0), None).fill(Batch(), Purpose.CAPTURE)

    def rehearse(self) -> None:
        """For the profile run: takes the memory that the graphs would."""
        self._platform.rehearse_pieces([partial(self._forward, size) for size in self._sizes])

    def capture(self) -> list[PiecewiseGraph]:
        """In ascending order of size."""
        graphs = []
        for size in self._sizes:
            replay_model = self._platform.capture_pieces(partial(self._forward, size))
            compute = partial(self._compute, replay_model)
            graphs.append(PiecewiseGraph(size, partial(self._run_step, compute), compute))
        return graphs[::-1]

    def _forward(self, size: int, cut: Cut) -> States:
        padded = replace(
            self._template,
            token_ids=self._token_ids[:size],
            positions=self._positions[:size],
            rotary_positions=None,
            active=self._active[:size],
            adapter_slots=None if self._adapter_slots is None else self._adapter_slots[:size],
            peer_tokens=size,
            cut=cut,
        )
        states = self._runner.compute(padded).states
        # Eager work must not find what the pieces have derived from their inputs.
        self._platform.ops.begin_step()
        return states

    def _run_step(self, compute: Callable[[Step], Computed], step: Step) -> Tensor:
        return self._runner.sample(step, compute(step))

    def _compute(self, replay_model: Callable[[Step], States], step: Step) -> Computed:
        token_ids = self._runner.draft_alone(step)
        tokens = len(token_ids)
        self._inputs.zero_()
        self._token_ids[:tokens].copy_(token_ids)
        # The pieces use the positions only for RoPE.
        self._positions[:tokens].copy_(
            step.positions if step.rotary_positions is None else step.rotary_positions
        )
        self._active[:tokens].copy_(step.active)
        if self._adapter_slots is not None and step.adapter_slots is not None:
            self._adapter_slots[:tokens].copy_(step.adapter_slots)
        padded = replay_model(step)
        states = States(padded.hidden[:tokens], [tapped[:tokens] for tapped in padded.tapped])
        return Computed(token_ids, states)
