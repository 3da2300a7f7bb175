"""A mistake in drafting only lowers acceptance, so the drafts themselves are compared."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from npu_runtime import ConfigError, SamplingParams
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.speculation import auto, head_files
from npu_runtime.speculation.drafter import Drafter
from npu_runtime.step import Purpose
from tests.emulator.scenarios import FIXED_DEPTH
from tests.speculation.test_lossless import CROWDED, WITH_HEADS
from tests.support import drafts, oracle
from tests.support.checkpoints import random_prompts

PARAMS = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)
EVERY_HEAD = [
    *WITH_HEADS,
    ("glm-5.2", "mtp"),
    *(
        pytest.param(name, "mtp", marks=pytest.mark.full)
        for name in ("glm4-moe-lite", "deepseek-v3.2", "glm-5")
    ),
]


def prompts():
    shared, short, single = random_prompts(50, 14, 1)
    return [shared, short, single, shared[:49] + short]


def logged_drafts(load, monkeypatch, folder, settings, **keys):
    with monkeypatch.context() as patch:
        log = drafts.DraftLog(patch)
        llm = load(
            folder,
            speculative_config=settings | FIXED_DEPTH,
            **CROWDED | {"num_gpu_blocks_override": 30} | keys,
        )
        entries = log.follow(llm, patch)
        llm.generate(prompts(), PARAMS)
    return entries


@pytest.mark.parametrize("platform", ["cpu", pytest.param("reference", marks=pytest.mark.full)])
@pytest.mark.parametrize(("variant", "method"), EVERY_HEAD)
def test_draft_logits_are_those_of_transformers_layers(
    speculating, load, monkeypatch, variant, method, platform
):
    folder, head, settings = speculating(variant, method)
    entries = logged_drafts(load, monkeypatch, folder, settings, platform=platform)
    assert len(entries) > 12
    for token_ids, drafted, logits in entries[::2]:
        expected = head.draft_logits(token_ids, drafted)
        assert (logits - expected).abs().max() <= oracle.TOLERANCES["float32"] * expected.abs().max()
        best = logits.argmax(-1)
        assert drafted == (best + head.d2t[best] if method == "eagle3" else best).tolist()


@pytest.mark.parametrize(("variant", "method"), WITH_HEADS)
def test_replayed_drafts_equal_eager_ones_at_every_position(speculating, load, monkeypatch, variant, method):
    folder, _, settings = speculating(variant, method)
    replayed, eager = (
        logged_drafts(load, monkeypatch, folder, settings, enforce_eager=eager) for eager in (False, True)
    )
    for ours, theirs in zip(replayed, eager, strict=True):
        assert ours[:2] == theirs[:2]
        assert torch.equal(ours[2], theirs[2])


@pytest.mark.parametrize("variant", ["deepseek-v3", pytest.param("glm-5.2", marks=pytest.mark.full)])
def test_a_head_drafts_as_well_after_accepted_runs_and_steps_without_drafts(
    speculating, load, monkeypatch, variant
):
    folder, head, settings = speculating(variant, "mtp")
    params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    expected = load(folder).generate(prompts()[:2], params)
    log = drafts.DraftLog(monkeypatch)
    drafts.let_scripts_overrule_heads(monkeypatch)
    llm = load(folder, speculative_config=settings)
    drafts.script(llm, monkeypatch, prompts()[:2], expected, 0.8)
    depths = iter([3, 0, 0, 1, 2] * 20)
    monkeypatch.setattr(llm._engine.speculator._policy, "choose", lambda *_: next(depths))
    entries = log.follow(llm, monkeypatch)
    llm.generate(prompts()[:2], params)
    assert llm.stats.accepted_by_position[2] > 0
    for token_ids, _, logits in entries:
        own_drafts = logits.argmax(-1).tolist()
        torch.testing.assert_close(logits, head.draft_logits(token_ids, own_drafts), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("variant", "method"), WITH_HEADS)
def test_every_head_gets_each_kind_of_step(speculating, load, monkeypatch, variant, method):
    folder, _, settings = speculating(variant, method)
    seen = set()
    for name in ("draft", "observe"):
        original = getattr(Drafter, name)

        def noting(proposer, step, *rest, name=name, call=original):
            seen.add((name, step.purpose, step.depth))
            return call(proposer, step, *rest)

        monkeypatch.setattr(Drafter, name, noting)
    llm = load(
        folder,
        speculative_config=settings | FIXED_DEPTH,
        max_num_seqs=3,
        compilation_config={"cudagraph_capture_sizes": [2]},
    )
    # More requests than the largest graph takes.
    llm.generate([[5, 6] * 20] * 3, SamplingParams(temperature=0, max_tokens=40, ignore_eos=True))
    calls = (("draft", 3), ("observe", 3), ("observe", 0))
    assert seen == {(name, purpose, depth) for name, depth in calls for purpose in Purpose}


def test_the_profile_run_balances_the_heads_experts_too(speculating, load, monkeypatch):
    folder, _, settings = speculating("deepseek-v3", "mtp")
    spreads, experts = [], TorchOperators.experts

    def counting(ops, x, weights, ids, held):
        counts = ids.flatten().bincount(minlength=held.total)
        spreads.append((counts.max() - counts.min()).item())
        return experts(ops, x, weights, ids, held)

    monkeypatch.setattr(TorchOperators, "experts", counting)
    load(folder, platform="reference", speculative_config=settings, enforce_eager=True)
    # The model's two layers of experts in the three profiled steps, and the head's in three passes.
    assert len(spreads) == 2 * 3 + 3
    assert max(spreads) <= 1


def test_a_steady_step_runs_nothing_outside_its_replay(speculating, load, monkeypatch):
    folder, _, settings = speculating("qwen3.5-moe", "mtp")
    llm = load(folder, speculative_config=settings | FIXED_DEPTH)
    stream = llm.stream([5, 6, 7], SamplingParams(seed=0, presence_penalty=1, logprobs=1, ignore_eos=True))
    # The prefill, and the step that captures the graph.
    next(stream)
    next(stream)
    kernels, calls = llm._engine.runner.platform._kernels, []
    run = kernels._library.npu_run
    monkeypatch.setattr(kernels._library, "npu_run", lambda *arguments: calls.append(1) or run(*arguments))
    with torch.profiler.profile() as profile:
        next(stream)
    assert (len(calls), llm.stats.depth) == (1, 3)
    assert {event.name for event in profile.events()} <= {
        "aten::to",
        "aten::detach",
        "detach",
        "aten::resolve_conj",
        "aten::resolve_neg",
    }


@pytest.mark.full
def test_the_whole_step_traces_as_one_graph(speculating, load, monkeypatch):
    folder, _, settings = speculating("deepseek-v3", "mtp")
    keys = {"platform": "reference", "compilation_config": {"cudagraph_capture_sizes": [2]}}
    params = SamplingParams(seed=0, max_tokens=9, repetition_penalty=1.2, ignore_eos=True)
    llm = load(folder, speculative_config=settings | FIXED_DEPTH, **keys)
    expected, runner = llm.generate(prompts()[:2], params), llm._engine.runner
    traced = torch.compile(runner.forward, backend="aot_eager", fullgraph=True, dynamic=False)
    runner.graphs = [replace(graph, replay=traced) if graph.depth else graph for graph in runner.graphs]
    assert llm.generate(prompts()[:2], params) == expected


@pytest.mark.parametrize(
    ("settings", "keys", "cause"),
    [
        ({"method": "mtp"}, {}, "has no MTP head; make one with `triton-npu train-mtp`"),
        ({"method": "eagle"}, {}, "needs 'model'"),
        ({"method": "ngram", "model": "m"}, {}, "takes no 'model'"),
        ({"method": "n-gram"}, {}, "the nearest valid value is 'ngram'"),
        ({"num_speculative_tokens": 2}, {}, "'method' is required"),
        ({"method": "ngram", "num_speculative_tokens": 16}, {}, "less than or equal to 15"),
        (
            {"method": "ngram", "num_speculative_tokens": 8},
            {"max_num_batched_tokens": 8},
            "largest valid value .* is 7",
        ),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, {}, "must not exceed"),
    ],
)
def test_settings_that_cannot_work_are_named(load, settings, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        load(speculative_config=settings, **keys)


def test_a_head_that_does_not_fit_is_named(speculating, load, tmp_path):
    folder, _, settings = speculating("qwen3", "eagle3")
    with pytest.raises(ConfigError, match=r"reads the layers \[2, 1, -1\], but the model has 2"):
        load(speculative_config=settings)
    with pytest.raises(ConfigError, match="is not a head from `triton-npu train-mtp`"):
        load(speculative_config=settings | {"method": "mtp"})
    config = json.loads((settings["model"] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_size": 64}))
    save_file({}, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match="is for a model of width 64"):
        load(speculative_config={"method": "eagle", "model": tmp_path})
    (tmp_path / "config.json").write_text(json.dumps(config | {"draft_vocab_size": "many"}))
    with pytest.raises(ConfigError, match="'draft_vocab_size' cannot be 'many'"):
        load(folder, speculative_config=settings | {"model": tmp_path})


def test_a_pickled_head_is_refused_with_a_conversion_that_works(speculating, load, monkeypatch, tmp_path):
    folder, head, settings = speculating("llama", "eagle")
    shutil.copy(settings["model"] / "config.json", tmp_path)
    torch.save(head.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="is a pickle, which is never loaded") as refusal:
        load(folder, speculative_config=settings | {"model": tmp_path})
    command = str(refusal.value).splitlines()[-1].strip()
    assert command in (Path(__file__).parents[2] / "docs" / "draft-heads.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(shlex.split(command)[-1], {})
    token_ids, drafted, logits = logged_drafts(load, monkeypatch, folder, settings | {"model": tmp_path})[0]
    torch.testing.assert_close(logits, head.draft_logits(token_ids, drafted), atol=1e-3, rtol=0)


def test_a_pickled_head_on_the_hub_is_refused_before_the_model_loads(load, monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for module in (auto, head_files):
        monkeypatch.setattr(module, "model_folder", lambda name, wanted_files, download_dir: tmp_path)
    monkeypatch.setattr(
        "npu_runtime.runner.blueprint.Decoder", lambda *_: pytest.fail("the model was loaded")
    )
    with pytest.raises(ConfigError, match="hf download some/head --local-dir DIR"):
        load(speculative_config={"method": "eagle", "model": "some/head"})


def test_eagle3_in_its_other_published_layouts(speculating, load, monkeypatch, tmp_path):
    folder, head, settings = speculating("qwen3", "eagle3")
    tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in head.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    layer, ids = head.config.to_dict(), "eagle_aux_hidden_state_layer_ids"
    monkeypatch.setattr(head, "taps", [1, 2, 4])
    for config in (
        {"transformer_layer_config": layer, "draft_vocab_size": head.DRAFT_VOCAB_SIZE, ids: [1, 2, 4]},
        layer | {"eagle_config": {ids: [0, 1, 3]}},
    ):
        (tmp_path / "config.json").write_text(json.dumps(config))
        token_ids, drafted, logits = logged_drafts(load, monkeypatch, folder, settings | {"model": tmp_path})[
            0
        ]
        torch.testing.assert_close(logits, head.draft_logits(token_ids, drafted), atol=1e-3, rtol=0)


def test_buffers_written_in_loops_and_with_numpy_give_the_same_drafts(speculating, load, monkeypatch):
    folder, _, settings = speculating(*WITH_HEADS[0])
    results = []
    for most_tokens in (0, 1000):
        monkeypatch.setattr("npu_runtime.runner.buffers._MOST_TOKENS_WITHOUT_NUMPY", most_tokens)
        entries = logged_drafts(load, monkeypatch, folder, settings)
        results.append({tuple(token_ids): logits.tolist() for token_ids, _, logits in entries})
    assert len(results[0]) > 12
    assert results[0] == results[1]
