"""The ways to bring tokens and experts together. None has a capacity at which it would drop a token."""

from collections.abc import Callable

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.distributed.groups import Groups
from npu_runtime.moe.dispatch import DispatchPlan, Strategy
from npu_runtime.moe.load import ExpertLoad
from npu_runtime.platforms.operands import Experts
from npu_runtime.platforms.operators import Operators
from npu_runtime.platforms.platform import Mc2
from npu_runtime.step import Step

# Maps tokens to their routing weights and expert ids.
Router = Callable[[Tensor], tuple[Tensor, Tensor]]


class Dispatcher:
    """A replica's tensor-parallel ranks pass the same tokens, and get results that add up to the layer's."""

    def __init__(
        self, plan: DispatchPlan, ops: Operators, groups: Groups, mc2: Mc2 | None, load: ExpertLoad
    ) -> None:
        self.plan = plan
        self.load = load
        self._ops = ops
        self._groups = groups
        self._mc2 = mc2

    def __call__(self, x: Tensor, route: Router, experts: Experts, step: Step) -> Tensor:
        strategy = self.plan.strategy(step.peer_tokens)
        if strategy is Strategy.ALL_GATHER:
            return self._all_gather(x, route, experts, step.peer_tokens)
        if strategy is Strategy.MC2:
            return self._through_mc2(x, route, experts, step)
        own, share = self._own_share(x, len(x))
        outputs = self._all_to_all(own, *route(own), experts)
        return _pad_rows(outputs, share.start, max(len(x) - share.stop, 0))[: len(x)]

    def _all_gather(self, x: Tensor, route: Router, experts: Experts, peer_tokens: int) -> Tensor:
        """Every rank gets every token. Routing them again costs less than gathering their routes too."""
        replicas = self._groups.data
        all_tokens = replicas.gather_rows(_pad_rows(x, 0, peer_tokens - len(x)))
        weights, ids = route(all_tokens)
        outputs = self._ops.experts(all_tokens, weights, ids, experts)
        return replicas.scatter_sum(outputs)[: len(x)]

    def _own_share(self, x: Tensor, tokens: int) -> tuple[Tensor, range]:
        """Returns the rows that this tensor-parallel rank computes, padded with zeros, and their range."""
        share = self._groups.tensor.padded_share(tokens)
        return _pad_rows(x, 0, max(share.stop - len(x), 0))[share.start : share.stop], share

    def _through_mc2(self, x: Tensor, route: Router, experts: Experts, step: Step) -> Tensor:
        """Padding is not sent, so an idle replica makes no rank read an expert."""
        assert self._mc2 is not None
        own, _ = self._own_share(x, step.peer_tokens)
        own_rows = self._ops.once_a_step("rows for MC2", step.active, lambda: self._own_real_rows(step))
        outputs = self._mc2(own, *route(own), experts, own_rows[self._groups.tensor.rank])
        # One kernel zeroes the rows that MC2 leaves unwritten, and pads with zeros for the other ranks.
        return self._ops.zero_unless(own_rows[..., None], outputs).flatten(0, 1)[: len(x)]

    def _own_real_rows(self, step: Step) -> Tensor:
        """Returns a [ranks, share] mask that is set for the real tokens in this rank's share."""
        group = self._groups.tensor
        share = group.padded_share(step.peer_tokens)
        active = F.pad(step.active, (0, len(share) * group.size - len(step.active)))
        ranks = torch.arange(group.size, dtype=torch.int32, device=active.device)
        return (active.view(group.size, -1) > 0) & (ranks[:, None] == group.rank)

    def _all_to_all(self, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        """Sends a copy of each token to each of its experts, and takes the outputs back."""
        world = self._groups.world
        held = experts.held
        # The ids are sorted as floats, which every device does on its fast path.
        order = ids.flatten().float().argsort()
        counts = (ids.view(-1, 1) == torch.arange(experts.total, device=x.device)).sum(0, dtype=torch.int32)
        arriving = world.all_to_all(counts, [len(held)] * world.size, [len(held)] * world.size)
        both_counts = torch.stack([counts, arriving]).cpu()
        sent, received = both_counts.view(2, world.size, -1).sum(-1).tolist()

        rows = world.all_to_all(x.index_select(0, order // ids.shape[1]), sent, received)
        if len(rows):
            row_ids = torch.tensor([*held] * world.size, dtype=torch.int32).repeat_interleave(both_counts[1])
            row_ids = row_ids[:, None].to(x.device)
            rows = self._ops.experts(rows, torch.ones_like(row_ids, dtype=torch.float32), row_ids, experts)
        outputs = world.all_to_all(rows, received, sent).index_select(0, order.float().argsort())
        return (outputs.view(*ids.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


def _pad_rows(x: Tensor, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0, before, after)) if before or after else x
