"""Adapters that PEFT saved give PEFT's logits, in every kind of layer, weight format and step."""

from contextlib import closing

import pytest
import torch
from transformers import AutoModelForImageTextToText

from npu_runtime import UnsupportedRequestError
from tests.emulator.scenarios import FIXED_DEPTH
from tests.support import adapters, block_heads, drafts, heads, int4, oracle
from tests.support.adapters import greedy
from tests.support.checkpoints import random_prompts

# A slow reader would leave each adapter a batch of its own.
pytestmark = pytest.mark.usefixtures("_quick_reader")
FULL = pytest.mark.full
EXACT = oracle.TOLERANCES["float32"]
# The first prompt takes an eager step, and then one in pieces.
CHUNKED = {"max_num_batched_tokens": 80, "compilation_config": {"cudagraph_capture_sizes": [2, 4]}}


@pytest.mark.parametrize(
    ("model", "platform", "dtype"),
    [
        ("llama", "cpu", "float32"),
        ("llama", "reference", "float32"),
        ("qwen3.5-moe", "cpu", "float32"),
        ("deepseek-v3", "cpu", "float32"),
        pytest.param("granite", "cpu", "float32", marks=FULL),
        pytest.param("llama-biased", "cpu", "float16", marks=FULL),
        pytest.param("qwen3", "cpu", "bfloat16", marks=FULL),
        pytest.param("qwen3-next", "reference", "float32", marks=FULL),
        pytest.param("deepseek-v3-plain", "reference", "float32", marks=FULL),
        pytest.param("glm-5.2", "cpu", "float32", marks=FULL),
        pytest.param("gpt-oss", "cpu", "float32", marks=FULL),
    ],
)
def test_a_mixed_batch_agrees_with_peft(tiny, adapters_of, load_adapted, model, platform, dtype):
    llm = load_adapted(model, platform=platform, dtype=dtype, **CHUNKED)
    adapters.check_mixed_batch(llm, tiny(model), adapters_of(model), dtype, oracle.TOLERANCES[dtype])
    assert llm.stats.replayed_steps > llm.stats.piecewise_steps


@pytest.mark.parametrize("platform", ["cpu", pytest.param("reference", marks=FULL)])
def test_adapters_and_none_share_each_kind_of_step(tiny, adapters_of, load_adapted, platform):
    llm = load_adapted(platform=platform, enable_prefix_caching=False)
    folders = adapters_of()
    llm.generate([[5]] * 3, [greedy(name, max_tokens=1) for name in folders])
    for lengths, eager, in_pieces in (((200, 150, 2, 50), 1, 0), ((9, 5, 2, 7), 0, 1)):
        before = llm.stats
        adapters.check_mixed_batch(llm, tiny(), folders, "float32", EXACT, lengths)
        assert llm.stats.eager_steps - before.eager_steps == eager
        assert llm.stats.piecewise_steps - before.piecewise_steps == in_pieces
        assert llm.stats.replayed_steps - before.replayed_steps == in_pieces + 7


def test_prompt_logprobs_have_the_adapter(tiny, adapters_of, load_adapted):
    (prompt,) = random_prompts(12)
    (completion,) = load_adapted().generate([prompt], greedy("whole", max_tokens=1, prompt_logprobs=0))
    with adapters.applied(tiny(), "float32", adapters_of()["whole"]):
        expected = oracle.logits(tiny(), "float32", prompt).log_softmax(-1)[range(11), prompt[1:]]
    scores = [
        scored[token].logprob
        for scored, token in zip(completion.prompt_logprobs[1:], prompt[1:], strict=True)
    ]
    torch.testing.assert_close(torch.tensor(scores), expected, atol=1e-3, rtol=0)


def test_the_fallback_in_pytorch_replays_among_the_kernels(tiny, adapters_of, load_adapted):
    llm = load_adapted(fallback_operators="add_lora", **CHUNKED)
    adapters.check_mixed_batch(llm, tiny(), adapters_of(), "float32", EXACT)
    assert llm.stats.replayed_steps > 0


@FULL
def test_an_adapter_that_was_trained_with_the_vision_tower_gives_the_same(tiny, adapters_of, load, tmp_path):
    source = tiny("qwen3.5")
    nested = adapters.write(source, tmp_path, model=AutoModelForImageTextToText.from_pretrained(source))
    flat = adapters_of("qwen3.5")["whole"]

    def take_its_values(tensors):
        values = adapters.load_file(flat / "adapter_model.safetensors")
        tensors.update({name: values[name.replace("language_model.", "")] for name in tensors})
        assert tensors.keys().isdisjoint(values)

    adapters.edit_tensors(nested, take_its_values)
    llm = load("qwen3.5", enable_lora=True, lora_modules={"nested": nested, "flat": flat})
    first, second = llm.generate(random_prompts(9) * 2, [greedy("nested"), greedy("flat")])
    assert first.logprobs == second.logprobs


def test_an_adapter_follows_the_reordered_features_of_four_bit_weights(tiny, adapters_of, load, tmp_path):
    pair = int4.gptq(tiny(), tmp_path, int4.Rule(32, shuffle=1))
    keys = {"platform": "reference", "dtype": "float32", "enforce_eager": True}
    llm = load(pair.quantised, enable_lora=True, lora_modules=adapters_of(), **keys)
    adapters.check_mixed_batch(llm, pair.dequantised, adapters_of(), "float32", 10 * EXACT)


@FULL
def test_an_adapter_stays_in_floats_beside_int8_weights(tiny, adapters_of, load_adapted):
    llm = load_adapted(quantization="int8")
    adapters.check_mixed_batch(llm, tiny(), adapters_of(), "float32", 0.05)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        ("llama", "ngram"),
        pytest.param("qwen3.5", "mtp", marks=FULL),
        *(pytest.param("llama", method, marks=FULL) for method in block_heads.METHODS),
    ],
)
def test_drafts_change_no_bit(tiny, adapters_of, load, load_adapted, tmp_path, monkeypatch, model, method):
    prompts = random_prompts(30, 7, 1, 3)
    params = [greedy(name, max_tokens=12) for name in (*adapters.KINDS, None)]
    expected = load_adapted(model, enforce_eager=True).generate(prompts, params)
    folder = tiny(model)
    settings = {"method": method}
    if method == "mtp":
        folder = tmp_path / "with a head"
        _, settings = heads.add_head(tiny(model), folder, method)
    if method in block_heads.METHODS:
        _, settings = block_heads.write_drafter(folder, tmp_path, method)
    drafts.let_scripts_overrule_heads(monkeypatch)
    keys = {"enable_lora": True, "lora_modules": adapters_of(model)}
    llm = load(folder, speculative_config=settings | FIXED_DEPTH, **keys)
    drafts.script(llm, monkeypatch, prompts, expected, 0.75)
    assert [each.logprobs for each in llm.generate(prompts, params)] == [each.logprobs for each in expected]
    assert 0 < llm.stats.accepted_tokens < llm.stats.drafted_tokens


@FULL
@pytest.mark.parametrize(
    ("model", "layout"), [("qwen3.5-moe", {"tensor_parallel_size": 2}), ("llama", {"data_parallel_size": 2})]
)
def test_ranks_swap_adapters_together(tiny, adapters_of, load_adapted, tmp_path, model, layout):
    folders = adapters_of(model)
    keys = {"lora_modules": folders, "lora_folder": tmp_path, "max_loras": 2, **CHUNKED, **layout}
    with closing(load_adapted(model, **keys)) as llm:
        adapters.write(tiny(model), tmp_path / "large", r=17)
        with pytest.raises(UnsupportedRequestError, match="a rank of 17"):
            llm.generate([[5]], greedy("large"))
        adapters.check_mixed_batch(llm, tiny(model), folders, "float32", EXACT)


@FULL
def test_real_weights_agree_with_peft(smollm, load, tmp_path):
    folders = {"whole": adapters.write(smollm, tmp_path, r=16, lora_alpha=4)}
    llm = load(smollm, dtype="float32", max_model_len=256, enable_lora=True, lora_modules=folders)
    adapters.check_mixed_batch(llm, smollm, folders, "float32", EXACT)
