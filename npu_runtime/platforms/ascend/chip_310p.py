"""The 310P, as on the Atlas 300I Duo."""

import torch

from npu_runtime.platforms.ascend.chip import Chip
from npu_runtime.platforms.ascend.weight_formats import FORMATS_310P
from npu_runtime.platforms.traits import PeakRates


def _operators() -> type:
    from npu_runtime.platforms.ascend.atb_operators import AtbOperators

    return AtbOperators


ASCEND_310P = Chip(
    name="ascend_310p",
    soc_versions=range(200, 206),
    operators=_operators,
    torchair_operators=None,
    dtypes=(torch.float16,),
    weight_formats=FORMATS_310P,
    block_sizes=(128, 64),
    max_block_elements=16384,
    max_head_size=256,
    max_query_width=16384,
    max_sequences=2000,
    max_context=262144,
    expert_count_step=16,
    expert_width_step=16,
    expert_hidden_step=32,
    attention_operators=frozenset({"paged_attention", "write_kv"}),
    lengths_on_host=False,
    fuses_delta_rule=False,
    has_nz_cache=True,
    has_int8_cache=False,
    takes_sinks=False,
    default_max_num_seqs=32,
    # What torch_npu reports of the 48 GB.
    usual_memory=43 << 30,
    # Half of an Atlas 300I Duo, which has two.
    peak_rates=PeakRates(204e9, 70e12, 140e12),
    # Its operators take large workspaces that the profile run does not see.
    cache_share=0.5,
    copies_tied_head=True,
    # Of 992 streams and 1,024 events, with the rest left to the runtime and to eager steps.
    graph_streams=900,
    graph_events=900,
    graphs_from_cann=(9, 0),
    has_vector_collectives=False,
    caches_collectives=False,
    groups_span_hosts=False,
    has_all_to_all=False,
    mc2=None,
)
