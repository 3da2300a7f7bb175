"""The `npu::` operators for experts, as torch_npu's manual describes them. Unwritten rows are NaN."""

import os
from itertools import pairwise

import torch
import torch.distributed as dist

from tests.ascend.int8_stand_ins import by_token, check_int8_groups
from tests.ascend.stand_in import A2_A3, EVERY_CHIP, FLOAT, HALF, same_dtype, stand_in, within
from tests.emulator.memory import EmulatedMemory, Tag, expect

npu = torch.ops.npu
_ASSIST_WIDTH = 128


@stand_in(npu.npu_moe_gating_top_k.default, A2_A3)
def gating_top_k(x, k, bias, k_group, group_count, group_select_mode, norm_type, routed_scaling_factor):
    same_dtype(FLOAT, x, x if bias is None else bias)
    size = x.shape[1] // group_count
    expect(
        x.dim() == 2 and x.shape[1] % group_count == 0 and size > 2, "groups need more than 2 experts each"
    )
    expect(-(-size // 32) * 32 * group_count <= 2048, "there are too many experts")
    expect(1 <= k_group <= group_count and 1 <= k <= size * k_group, "k does not fit the chosen groups")
    scores = x.float().sigmoid() if norm_type else x.float().softmax(1)
    ids = []
    for row in scores if bias is None else scores + bias:
        leaders = row.view(group_count, size).sort(descending=True).values[:, : 1 + group_select_mode]
        groups = leaders.sum(1).argsort(descending=True)[:k_group]
        eligible = (groups[:, None] * size + torch.arange(size)).flatten()
        ids.append(eligible[row[eligible].argsort(descending=True)[:k]])
    weights = scores.gather(1, torch.stack(ids))
    if norm_type:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return (weights * routed_scaling_factor).to(x.dtype), torch.stack(ids).int(), scores.fill_(torch.nan)


@stand_in(npu.npu_moe_gating_top_k_softmax.default, EVERY_CHIP, contiguous=("x",))
def gating_top_k_softmax(x, finished, k):
    expect(finished is None, "every row is modelled as unfinished")
    if EmulatedMemory.current().chip == "310p":
        expect(x.dtype == torch.float16 and len(x) <= 1024, "at most 1024 rows of float16 are taken")
    weights, ids = x.float().softmax(1).topk(k)
    return weights.to(x.dtype), ids.int(), torch.arange(ids.numel()).view(k, -1).T.int()


@stand_in(npu.npu_moe_init_routing_v2.default, EVERY_CHIP)
def init_routing(
    x, expert_idx, active_num, expert_num, expert_tokens_num_type, expert_tokens_num_flag, active_expert_range
):
    on_310p, (first, end) = EmulatedMemory.current().chip == "310p", active_expert_range
    same_dtype(FLOAT, x)
    same_dtype([torch.int32], expert_idx)
    within(expert_idx, expert_num, "an expert")
    expect(len(x) == len(expert_idx) > 0 and active_num == expert_idx.numel(), "every choice must be active")
    expect(expert_tokens_num_flag and expert_tokens_num_type in (0, 1), "only sums and counts are modelled")
    expect(0 <= first < end <= expert_num, "the active range is outside the experts")
    expect(not on_310p or x.shape[1] % 16 == 0, "H must be a multiple of 16")
    # There the range never reaches the kernel, and only sizes the tensor that it writes its sums to.
    expect(not on_310p or (first, end) == (0, expert_num), "the range must hold every expert")
    by_expert = [(expert_idx.flatten() == expert).nonzero()[:, 0] for expert in range(first, end)]
    choices, counts = torch.cat(by_expert), torch.tensor([len(each) for each in by_expert])
    rows = x.new_full((active_num, x.shape[1]), torch.nan)
    rows[: len(choices)] = x[choices // expert_idx.shape[1]]
    places = torch.full((active_num,), -1, dtype=torch.int32)
    places[choices] = torch.arange(len(choices), dtype=torch.int32)
    as_sums = on_310p or expert_tokens_num_type == 0
    return rows, places, counts.cumsum(0) if as_sums else counts, torch.full((active_num,), torch.nan)


@stand_in(npu.npu_grouped_matmul.default, EVERY_CHIP)
def grouped_matmul(x, weight, scale, per_token_scale, group_list, split_item, group_type, output_dtype):
    (rows,), (stack,), memory = x, weight, EmulatedMemory.current()
    same_dtype([torch.int64], group_list)
    if scale is None:
        same_dtype(HALF, rows, stack)
        wanted, dtype = Tag.NZ if memory.chip == "310p" else Tag.ND, rows.dtype
        expect(
            not memory.checks_tags or memory.tag_of(stack) is wanted, f"the weight must be in {wanted.value}"
        )
    else:
        dtype = check_int8_groups(rows, stack, *scale, *per_token_scale, output_dtype)
        rows, stack = rows * per_token_scale[0][:, None], stack * scale[0].float()[:, None]
    expect((split_item, group_type) == (2, 0), "only one output, grouped by rows, is modelled")
    expect(
        stack.dim() == 3 and len(stack) == len(group_list) <= 1024, "each of up to 1024 groups needs a weight"
    )
    expect(memory.chip != "310p" or stack.shape[2] % 16 == 0, "N must be a multiple of 16")
    ends = [0, *group_list.tolist()]
    expect(ends == sorted(ends) and ends[-1] <= len(rows), "group_list must hold prefix sums within the rows")
    output = torch.full((len(rows), stack.shape[2]), torch.nan, dtype=dtype)
    for matrix, (begin, end) in zip(stack, pairwise(ends), strict=True):
        output[begin:end] = rows[begin:end].float() @ matrix.float()
    return [output]


@stand_in(npu.npu_moe_token_unpermute.default, EVERY_CHIP)
def token_unpermute(permuted_tokens, sorted_indices, probs):
    same_dtype(FLOAT, permuted_tokens, probs)
    same_dtype([torch.int32], sorted_indices)
    within(sorted_indices, len(permuted_tokens), "a row")
    chosen = permuted_tokens[sorted_indices.long()].view(*probs.shape, -1).float()
    return (chosen * probs[..., None]).sum(1).to(permuted_tokens.dtype)


def _everyones(tensor, group_name):
    """Really sent between the processes. Fails unless all of them bring one shape."""
    group = dist.distributed_c10d._resolve_process_group(group_name)
    shapes = [None] * group.size()
    dist.all_gather_object(shapes, tensor.shape, group)
    expect(len(set(shapes)) == 1, f"with global_bs 0, all ranks need equally many tokens, not {shapes}")
    parts = [torch.empty_like(tensor) for _ in shapes]
    dist.all_gather(parts, tensor.contiguous(), group)
    return torch.cat(parts)


def _check_mc2(x, expert_ids, ep_world_size, moe_expert_num, scales, algorithm):
    on_a2 = EmulatedMemory.current().chip == "a2"
    expect(algorithm == ("fullmesh" if on_a2 else ""), "only the full mesh is modelled")
    expect((scales is not None) == on_a2, "the A2 needs the scales, and the A3 does not take them")
    (tokens, top_k), hidden_size = expert_ids.shape, x.shape[1]
    same_dtype(HALF, x)
    same_dtype([torch.int32], expert_ids)
    within(expert_ids, moe_expert_num, "an expert")
    expect(all(len(set(row)) == top_k for row in expert_ids.tolist()), "a token's experts must differ")
    most_tokens, hidden_sizes = (256, range(32, 7169, 32)) if on_a2 else (512, range(1024, 8193))
    expect(
        0 < tokens <= most_tokens and top_k <= 16 and hidden_size in hidden_sizes,
        "a size is outside the limits",
    )
    expect(
        ep_world_size >= 2 and moe_expert_num % ep_world_size == 0, "the ranks must share the experts equally"
    )
    sent, returned = (
        -(-size // 512) * 512 for size in (-(-2 * hidden_size // 32) * 32 + 64, 2 * hidden_size)
    )
    needed = 2 * tokens * (moe_expert_num * sent + (top_k + 1) * returned)
    expect(int(os.environ.get("HCCL_BUFFSIZE", 200)) << 20 >= needed, "HCCL_BUFFSIZE is too small")


# Given the scales, the Meta kernel asks the device for its version.
@stand_in(npu.npu_moe_distribute_dispatch_v2.default, A2_A3, meta_refuses=("expert_scales",))
def dispatch(
    x,
    expert_ids,
    group_ep,
    ep_world_size,
    ep_rank_id,
    moe_expert_num,
    expert_scales,
    quant_mode,
    expert_token_nums_type,
    comm_alg,
):
    _check_mc2(x, expert_ids, ep_world_size, moe_expert_num, expert_scales, comm_alg)
    tokens, ids = _everyones(x, group_ep), _everyones(expert_ids, group_ep)
    held = moe_expert_num // ep_world_size
    by_expert = [(ids.flatten() == ep_rank_id * held + own).nonzero()[:, 0] for own in range(held)]
    choices, counts = torch.cat(by_expert), torch.tensor([len(each) for each in by_expert])
    room = len(tokens) * min(held, ids.shape[1])
    rows = x.new_full((room, x.shape[1]), torch.nan)
    rows[: len(choices)] = tokens[choices // ids.shape[1]]
    origins = torch.full((room * _ASSIST_WIDTH,), -1, dtype=torch.int32)
    origins[: len(choices)] = choices
    received = torch.full((moe_expert_num,), len(choices), dtype=torch.int32)
    token_nums = counts if expert_token_nums_type else counts.cumsum(0)
    expect(bool((_everyones(torch.tensor([quant_mode]), group_ep) == quant_mode).all()), "ranks send alike")
    expect(quant_mode in (0, 2), "tokens are sent as they are, or quantised by token")
    return (
        *(by_token(rows) if quant_mode else (rows, torch.empty(room))),
        origins,
        token_nums,
        received,
        received.new_empty(0),
        torch.empty(0 if expert_scales is None else room),
    )


@stand_in(npu.npu_moe_distribute_combine_v2.default, A2_A3, contiguous=("expert_scales",))
def combine(
    expand_x,
    expert_ids,
    assist_info_for_combine,
    ep_send_counts,
    expert_scales,
    group_ep,
    ep_world_size,
    ep_rank_id,
    moe_expert_num,
    expand_scales,
    comm_alg,
):
    _check_mc2(expand_x, expert_ids, ep_world_size, moe_expert_num, expand_scales, comm_alg)
    same_dtype([torch.float32], expert_scales)
    count = ep_send_counts[-1]
    by_choice = torch.zeros(ep_world_size * expert_ids.numel(), expand_x.shape[1])
    by_choice[assist_info_for_combine[:count].long()] = expand_x[:count].float()
    from_all = _everyones(by_choice, group_ep).view(ep_world_size, ep_world_size, *expert_ids.shape, -1)
    return (from_all[:, ep_rank_id].sum(0) * expert_scales[..., None]).sum(1).to(expand_x.dtype)
