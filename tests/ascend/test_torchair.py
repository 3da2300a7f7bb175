"""The decode step as torchair takes it. Its graph engine cannot start without a device, so nothing is compiled."""

import pytest

from tests.emulator import scenarios


def torchair(**keys):
    return {
        "additional_config": {
            "torchair_graph_config": {"enabled": "true", "graph_batch_sizes": [2, 5], **keys}
        }
    }


@pytest.mark.parametrize("model", ["llama-128", pytest.param("qwen3-64", marks=pytest.mark.full)])
def test_each_size_traces_whole_once_and_gives_the_right_tokens(emulate, load_emulated, checkpoint, model):
    npu = emulate("a2")
    llm = load_emulated(model, dtype="float16", **torchair())
    assert len(npu.traced_graphs) == 2
    scenarios.check_crowded_batch(llm, checkpoint(model))
    scenarios.check_sampling_options(llm)
    assert len(npu.traced_graphs) == 2
    assert scenarios.count_steps(llm, npu.emulated)[1] == {"launches": 3, "synchronisations": 1}
