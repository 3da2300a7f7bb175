"""Runs a pooling model on whole texts: as one graph or in pieces where those fit, and otherwise eagerly."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import cast

import numpy as np
from torch import Tensor

from npu_runtime.config.pooling import PoolingType
from npu_runtime.platforms.platform import Forward, Platform
from npu_runtime.pooling.architecture import Body
from npu_runtime.pooling.head import Floats, Head
from npu_runtime.pooling.limits import PoolingLimits
from npu_runtime.runner.text_buffers import Text, TextBuffers
from npu_runtime.step import Cut, Step, TextStep

# In a longer step, recording the kernel calls anew is too small a share of the time to matter.
_MOST_WHOLE_GRAPH_TOKENS = 128
_MOST_WHOLE_GRAPHS = 512


class PoolingRunner:
    def __init__(
        self, platform: Platform, body: Body, head: Head, pooling_type: PoolingType, limits: PoolingLimits
    ) -> None:
        self.platform = platform
        self.head = head
        self.limits = limits
        # By their token counts, ascending.
        self.piecewise_graphs: dict[int, Callable[[Step], Tensor]] = {}
        # The replayed steps include the piecewise ones.
        self.replayed_steps = 0
        self.piecewise_steps = 0
        self.eager_steps = 0
        self._ops = platform.ops
        self._body = body
        self._pooling_type = pooling_type
        self._buffers = TextBuffers(platform, limits.largest_step, limits.max_num_seqs, body.second_offset)
        self._whole_graph = lru_cache(_MOST_WHOLE_GRAPHS)(self._capture_whole)

    def capture_pieces(self) -> None:
        # Largest first, so that the smaller graphs fit into the memory that it leaves in the shared pool.
        sizes = self.limits.piecewise_sizes[::-1]
        graphs = {size: self.platform.capture_pieces(partial(self._forward_padded, size)) for size in sizes}
        self.piecewise_graphs = dict(sorted(graphs.items()))

    def rehearse_largest_step(self) -> None:
        """A device that lacks the memory then fails at load, and not in the middle of serving."""
        limits = self.limits
        count = min(limits.largest_step // limits.max_model_len, limits.max_num_seqs)
        step = self._buffers.fill([Text(np.zeros(limits.max_model_len, np.int32))] * count)
        self._forward(step).cpu()

    def run(self, texts: Sequence[Text], uses_graphs: bool = True) -> Floats:
        """Returns each text's vector or score before its activation. They are valid until the next step."""
        with self.platform.activate():
            step = self._buffers.fill(texts)
            pooled = self._compute(step) if uses_graphs else self._forward(step)
            return self.head.finish(pooled.cpu().float().numpy())

    def _compute(self, step: TextStep) -> Tensor:
        tokens = step.host_query_ends[-1]
        # A platform's graphs read only `host_query_ends` of a step, and hand the rest on to the model.
        opaque = cast(Step, step)
        if self.platform.traits.captures_whole_texts and tokens <= _MOST_WHOLE_GRAPH_TOKENS:
            self.replayed_steps += 1
            return self._whole_graph(tokens, len(step.host_query_ends))(opaque)
        for size, replay in self.piecewise_graphs.items():
            if size >= tokens:
                self.replayed_steps += 1
                self.piecewise_steps += 1
                self._ops.begin_step()
                return self._project(self._pool(replay(opaque)[:tokens], step))
        self.eager_steps += 1
        return self.platform.run_once(cast(Forward, self._forward), opaque)

    def _forward(self, step: TextStep) -> Tensor:
        self._ops.begin_step()
        if self._pooling_type == "MEAN":
            return self._project(self._pool(self._body.forward(step), step))
        return self._project(self._body.forward(step, self._pooled_rows(step)))

    def _forward_padded(self, size: int, cut: Cut) -> Tensor:
        self._ops.begin_step()
        return self._body.forward(replace(self._buffers.describe((size,)), cut=cut))

    def _capture_whole(self, tokens: int, texts: int) -> Forward:
        """Such a graph reads the texts' lengths from the buffers, so any lengths with this sum will do."""
        step = self._buffers.describe((*range(1, texts), tokens))
        return self.platform.capture_on_demand(cast(Forward, self._forward), cast(Step, step))

    def _pool(self, hidden: Tensor, step: TextStep) -> Tensor:
        if self._pooling_type == "MEAN":
            return self._ops.mean_rows(hidden, step)
        return self._ops.select_rows(hidden, self._pooled_rows(step))

    def _pooled_rows(self, step: TextStep) -> Tensor:
        return step.first_rows if self._pooling_type == "CLS" else step.last_rows

    def _project(self, pooled: Tensor) -> Tensor:
        return self.head.dense(pooled) if self.head.dense else pooled
