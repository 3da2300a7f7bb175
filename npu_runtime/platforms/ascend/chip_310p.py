"""The 310P, as on the Atlas 300I Duo."""

import torch

from npu_runtime.platforms.ascend.chip import Chip


def _operators() -> type:
    from npu_runtime.platforms.ascend.atb_operators import AtbOperators

    return AtbOperators


ASCEND_310P = Chip(
    name="ascend_310p",
    soc_versions=range(200, 206),
    operators=_operators,
    torchair_operators=None,
    dtypes=(torch.float16,),
    block_sizes=(128, 64),
    max_block_elements=16384,
    max_head_size=256,
    max_context=262144,
    expert_width_step=16,
    attention_operators=frozenset({"paged_attention", "write_kv"}),
    lengths_on_host=False,
    fuses_delta_rule=False,
    fuses_top_k=False,
    default_max_num_seqs=32,
    usual_memory=48 << 30,
    # Its operators take large workspaces that the profile run does not see.
    cache_share=0.5,
    copies_tied_head=True,
    # Assumed: Ascend's earlier inference chips have 1024.
    graph_streams=900,
    graphs_from_cann=(9, 0),
    # It runs out of event ids.
    graphs_with_collectives=2,
    has_all_to_all=False,
    mc2=None,
)
