"""LoRA adapters on the emulated chips."""

from functools import cache

import pytest

from tests.ascend.test_torchair import torchair
from tests.emulator import scenarios
from tests.emulator.adapters import check_adapters, check_swap_beside_a_stream
from tests.support import adapters

FULL = pytest.mark.full


@pytest.fixture(scope="module")
def adapters_of(checkpoint, tmp_path_factory):
    return cache(lambda model: adapters.write_kinds(checkpoint(model), tmp_path_factory.mktemp("adapters")))


@pytest.mark.parametrize(
    ("chip", "model", "keys"),
    [
        ("a2", "llama-128", {"dtype": "float16"}),
        pytest.param("310p", "llama-128", {"check_operators": True}, marks=FULL),
        pytest.param("a3", "qwen3.5", {"dtype": "bfloat16"}, marks=FULL),
    ],
    ids=str,
)
def test_adapters_agree_with_peft_and_stay_on_the_ai_core(
    emulate, load_emulated, checkpoint, adapters_of, chip, model, keys
):
    memory = emulate(chip).emulated
    folders = adapters_of(model)
    llm = load_emulated(model, enable_lora=True, lora_modules=folders, max_loras=2, **keys)
    check_swap_beside_a_stream(llm, memory, "whole", "subset")
    check_adapters(llm, checkpoint(model), folders)
    assert llm.stats.piecewise_steps > 0
    stream = llm.stream([5, 6, 7], adapters.greedy("whole", logprobs=None))
    next(stream)
    memory.ran.clear()
    list(stream)
    assert memory.ran.kernels
    assert not memory.ran.slow_kernels
    counts = scenarios.count_steps(llm, memory, temperature=0, lora_name="whole")[1]
    assert counts == scenarios.count_steps(llm, memory, temperature=0)[1]
    assert counts["synchronisations"] == 1


@FULL
def test_a_traced_graph_serves_whichever_adapters_the_slots_hold(
    emulate, load_emulated, checkpoint, adapters_of
):
    npu = emulate("a2")
    folders = adapters_of("llama-128")
    keys = torchair(graph_batch_sizes=[5])
    llm = load_emulated(dtype="float16", enable_lora=True, lora_modules=folders, max_loras=2, **keys)
    traced = len(npu.traced_graphs)
    check_adapters(llm, checkpoint("llama-128"), folders)
    assert len(npu.traced_graphs) == traced > 0
