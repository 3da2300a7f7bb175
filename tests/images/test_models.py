"""The towers, and the decoders with their outputs, against transformers."""

import shutil

import pytest
import torch

from npu_runtime import SamplingParams
from npu_runtime.checkpoint.architecture import Architecture
from tests.support import checkpoints, heads, images, oracle, ranks
from tests.support.block_heads import write_drafter

FULL = pytest.mark.full
# Chunks that end inside images, and a tower that works in several blocks.
CHUNKED = {"max_num_batched_tokens": 23}


@pytest.mark.parametrize(
    ("name", "platform", "dtype", "keys"),
    [
        ("qwen3-vl-moe", "cpu", "float32", CHUNKED),
        ("qwen3.5", "cpu", "float32", {}),
        ("idefics3", "cpu", "float32", CHUNKED),
        ("qwen3-vl", "reference", "float32", CHUNKED | {"enforce_eager": True}),
        pytest.param("qwen3.5-moe", "reference", "float32", {"max_num_seqs": 2}, marks=FULL),
        pytest.param("idefics3", "reference", "float16", {"enforce_eager": True}, marks=FULL),
        pytest.param("qwen3-vl", "cpu", "bfloat16", {"allow_bf16_products": False}, marks=FULL),
        pytest.param("qwen3-vl", "cpu", "float32", {"fallback_operators": ["gelu", "rotary"]}, marks=FULL),
    ],
    ids=str,
)
def test_logits_agree_with_transformers(load_seeing, seeing, name, platform, dtype, keys):
    llm = load_seeing(name, platform=platform, dtype=dtype, **keys)
    images.check_engine(llm, seeing(name), dtype, oracle.tolerance(platform, dtype))
    assert llm.stats.encoded_images == 3


def test_the_check_notices_a_wrong_axis(load_seeing, seeing):
    llm = load_seeing(hf_overrides={"mrope_section": [6, 5, 5]})
    with pytest.raises(oracle.MismatchError):
        images.check_engine(llm, seeing("qwen3-vl"))


def test_prompt_logprobs_agree_with_transformers(load_seeing, seeing):
    prompt = images.mixed_prompts()[2]
    (completion,) = load_seeing(**CHUNKED).generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0))
    token_ids, logits = images.logits(seeing("qwen3-vl"), "float32", prompt)
    expected = logits[:-1].log_softmax(-1).gather(1, torch.tensor(token_ids[1:])[:, None]).flatten()
    scored = zip(completion.prompt_logprobs[1:], token_ids[1:], strict=True)
    ours = torch.tensor([entry[token_id].logprob for entry, token_id in scored])
    assert (ours - expected).abs().max() < 2e-4 * logits.abs().max()


@FULL
def test_experts_as_transformers_5_holds_them(load, seeing, tmp_path):
    folder = shutil.copytree(seeing("qwen3-vl-moe"), tmp_path / "model")
    checkpoints.edit_tensors(folder, images.transpose_experts)
    images.check_engine(load(folder, dtype="float32"), seeing("qwen3-vl-moe"))


@FULL
def test_the_last_layer_gets_its_features_too(load, tmp_path):
    folder = images.write(tmp_path, "qwen3-vl", text={"num_hidden_layers": 2})
    images.check_engine(load(folder, dtype="float32"), folder)


def test_an_mtp_head_changes_no_bit(load, load_seeing, seeing, tmp_path):
    folder = tmp_path / "model"
    _, settings = heads.add_head(seeing("qwen3.5"), folder, "mtp")
    llm = load(folder, dtype="float32", speculative_config=settings | {"adaptive_depth": False}, **CHUNKED)
    prompts = images.mixed_prompts()
    assert llm.generate(prompts, images.GREEDY) == load_seeing("qwen3.5").generate(prompts, images.GREEDY)
    assert llm.stats.drafted_tokens > 0


@FULL
@pytest.mark.parametrize("method", ["dflash", "draft_model"])
def test_a_drafter_of_many_layers_changes_no_bit(load, load_seeing, seeing, tmp_path, method):
    spec = Architecture(seeing("qwen3-vl")).spec
    alike = checkpoints.write(tmp_path / "text", "qwen3", hidden_size=spec.hidden_size)
    _, settings = write_drafter(alike, tmp_path / "head", method)
    settings |= {"adaptive_depth": False}
    llm = load(seeing("qwen3-vl"), dtype="float32", speculative_config=settings, **CHUNKED)
    prompts = images.mixed_prompts()
    assert llm.generate(prompts, images.GREEDY) == load_seeing("qwen3-vl").generate(prompts, images.GREEDY)
    assert llm.stats.drafted_tokens > 0


@FULL
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3-vl", ranks.layout(tp=2)),
        # The tower's three heads do not divide, so each rank runs all of it.
        ("idefics3", ranks.layout(tp=2)),
        ("qwen3-vl-moe", ranks.layout(dp=2, ep=True)),
    ],
    ids=str,
)
def test_several_ranks_agree_with_transformers(load_seeing, seeing, name, layout):
    llm = load_seeing(name, **layout, **CHUNKED)
    try:
        images.check_engine(llm, seeing(name))
    finally:
        llm.close()
