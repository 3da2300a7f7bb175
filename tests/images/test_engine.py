"""Images beside chunks, prefix hits, preemptions and other streams."""

import logging
import shutil

import pytest

from npu_runtime import ConfigError, NpuError, SamplingParams, UnsupportedRequestError
from npu_runtime.engine import tower_turns
from npu_runtime.engine.pacer import Pacer
from npu_runtime.platforms import host
from npu_runtime.platforms.cpu.platform import CpuPlatform
from npu_runtime.platforms.traits import Memory, StepMemory
from npu_runtime.runner import tower_sizing
from npu_runtime.runner.tower_runner import TowerRunner
from tests.support import checkpoints, images
from tests.support.images import GREEDY, IMAGE_TOKEN, png, prompt_with

FULL = pytest.mark.full
LONG = GREEDY.model_copy(update={"max_tokens": 90})


def bits(completions):
    return [(each.token_ids, each.logprobs) for each in completions]


@pytest.mark.parametrize(
    "name", ["qwen3-vl", pytest.param("qwen3.5", marks=FULL), pytest.param("idefics3", marks=FULL)]
)
def test_no_bit_depends_on_chunks_batches_hits_or_preemptions(load_seeing, monkeypatch, name):
    prompts = images.mixed_prompts()
    alone = load_seeing(name, dtype="bfloat16", enable_prefix_caching=False, enforce_eager=True)
    answers = [alone.generate(prompt, LONG)[0] for prompt in prompts]
    expected = bits(answers)
    blocks = (max(answer.num_prompt_tokens for answer in answers) + LONG.max_tokens) // 16 + 1
    # The schedule then does not depend on the clock.
    monkeypatch.setattr(tower_turns, "_LONGEST_TURN_SECONDS", 1000)
    # There is then room for the outputs of only the largest image.
    monkeypatch.setattr(tower_sizing, "_USUAL_KEPT_TOKENS", 1)
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 7, "max_model_len": 16 * blocks}
    crowded = load_seeing(name, dtype="bfloat16", num_gpu_blocks_override=blocks, **limits)
    for _ in range(2):
        assert bits(crowded.generate(prompts * 2, LONG)) == expected * 2
        assert bits(crowded.generate(prompts[0], GREEDY)) == bits(alone.generate(prompts[0], GREEDY))
    assert bits(crowded.generate(prompts[0], LONG)) == expected[:1]
    stats = crowded.stats
    assert min(stats.preemptions, stats.prefix_hit_tokens, stats.replayed_steps) > 0


def test_text_has_the_bits_of_an_engine_without_the_tower(load_seeing):
    prompts = checkpoints.random_prompts(3, 70)
    without = load_seeing(language_model_only="true")
    beside = load_seeing().generate([*prompts, *images.mixed_prompts()], GREEDY)
    assert bits(beside[:2]) == bits(without.generate(prompts, GREEDY))
    with pytest.raises(UnsupportedRequestError, match="since 'language_model_only' is set"):
        without.generate(images.mixed_prompts(), GREEDY)


def test_prefixes_and_outputs_go_by_the_content_of_an_image(load_seeing):
    llm = load_seeing()

    def ask(file, text=f"{IMAGE_TOKEN} the fox", **keys):
        before = llm.stats.encoded_images
        (completion,) = llm.generate(prompt_with(text, file), GREEDY.model_copy(update=keys))
        return completion.num_cached_tokens, llm.stats.encoded_images - before

    assert ask(png(64, 64)) == (0, 1)
    assert ask(png(64, 64), f"{IMAGE_TOKEN} those dogs") == (64, 0)
    assert ask(images.file_of(images.picture(64, 64), "BMP")) == (64, 0)
    assert ask(images.picture(64, 64)) == (64, 0)
    assert ask(png(64, 64), f"other {IMAGE_TOKEN} the fox") == (0, 0)
    assert ask(png(64, 64, seed=1)) == (0, 1)
    assert ask(png(64, 64), cache_salt="another tenant") == (0, 1)
    (plain,) = llm.generate(f"{IMAGE_TOKEN * 64} the fox", GREEDY)
    assert plain.num_cached_tokens == 0


def test_images_that_outgrow_the_kept_outputs_run_again(load_seeing, seeing, monkeypatch):
    monkeypatch.setattr(tower_sizing, "_USUAL_KEPT_TOKENS", 1)
    llm = load_seeing()
    first, second = png(96, 88), png(88, 96, seed=1)
    prompt = prompt_with(f"{IMAGE_TOKEN} a {IMAGE_TOKEN} the {IMAGE_TOKEN} fox", first, second, first)
    images.check_completion(seeing("qwen3-vl"), "float32", 1e-4, prompt, llm.generate(prompt, GREEDY)[0])
    assert llm.stats.encoded_images == 3
    assert len(llm._engine.runner.tower._outputs) == 1


def test_a_stream_goes_on_between_the_slices_of_an_image(load_seeing, monkeypatch):
    # Each turn is then one slice.
    monkeypatch.setattr(Pacer, "gap_seconds", lambda _: 1e-9)
    prompt = prompt_with(f"{IMAGE_TOKEN} the fox", png(64, 64))
    endless = GREEDY.model_copy(update={"max_tokens": 300})
    llm = load_seeing(max_num_batched_tokens=64, enable_prefix_caching=False)
    engine = llm._engine
    (stream,) = engine.intake.accept([5, 6, 7], endless)
    engine.add(stream)
    engine.step()
    (request,) = engine.intake.accept(prompt["prompt"], GREEDY, images=prompt["multi_modal_data"]["image"])
    engine.add(request)
    steps = 0
    while not llm.stats.encoded_images:
        assert stream in engine.step()
        steps += 1
    assert steps > 40
    while engine.has_work:
        engine.step()
    expected = load_seeing().generate([[5, 6, 7], prompt], [endless, GREEDY])
    assert bits([stream.take_output(), request.take_output()]) == bits(expected)


def test_a_cancelled_or_failed_image_harms_no_other(load_seeing, seeing, monkeypatch):
    llm = load_seeing()
    engine = llm._engine
    with monkeypatch.context() as patch:
        patch.setattr(tower_turns, "_LONGEST_TURN_SECONDS", 1e-9)
        (cancelled,) = engine.intake.accept(IMAGE_TOKEN, GREEDY, images=[png(50, 50, seed=7)])
        engine.add(cancelled)
        assert not any(engine.step() for _ in range(4))
        engine.remove(cancelled)
    with monkeypatch.context() as patch:
        patch.setattr(TowerRunner, "_run_slices", lambda *_: 1 / 0)
        stream = llm.stream([5, 6, 7], LONG)
        tokens = next(stream).token_ids
        with pytest.raises(NpuError, match="the vision tower failed"):
            llm.generate(images.mixed_prompts()[0], GREEDY)
        assert len(tokens) + sum(len(part.token_ids) for part in stream) == LONG.max_tokens
    images.check_engine(llm, seeing("qwen3-vl"))


def test_several_answers_share_one_run_of_the_tower(load_seeing):
    llm = load_seeing()
    answers = llm.generate(images.mixed_prompts()[0], SamplingParams(n=3, temperature=0, max_tokens=4))
    assert len({tuple(answer.token_ids) for answer in answers}) == 1
    assert llm.stats.encoded_images == 1


def test_a_tower_that_would_shorten_the_context_is_left_out(load_seeing, monkeypatch, caplog):
    monkeypatch.setattr(host, "memory", lambda ranks: Memory(1 << 30, 24 << 20, 0))
    monkeypatch.setattr(CpuPlatform, "measure", lambda *_: StepMemory(0))
    keys = {
        "max_num_batched_tokens": 16,
        "max_num_seqs": 2,
        "hf_overrides": {"max_position_embeddings": 20000},
    }
    keys["mm_processor_kwargs"] = {"max_pixels": 1024}
    before = load_seeing("qwen3.5", language_model_only=True, **keys)._engine.max_model_len
    llm = load_seeing("qwen3.5", **keys)
    assert llm._engine.max_model_len == before < 20000
    assert "the vision tower is left out, since it would shorten 'max_model_len'" in caplog.text
    with pytest.raises(UnsupportedRequestError, match="did not fit"):
        llm.chat([{"role": "user", "content": [{"type": "image", "image": png(9, 9)}]}])
    advised = int(caplog.text.partition("to at most ")[2].partition(",")[0])
    assert load_seeing("qwen3.5", max_model_len=advised, **keys)._engine.image_format
    # A model that is made for images keeps its tower, and gives up context.
    text_only = load_seeing(language_model_only=True, **keys)._engine
    whole = load_seeing(**keys)._engine
    assert whole.image_format
    assert whole.max_model_len < text_only.max_model_len


def _drop_a_tensor(folder):
    checkpoints.edit_tensors(folder, lambda tensors: tensors.pop("model.visual.merger.norm.bias"))


def _drop_the_processor(folder):
    (folder / "preprocessor_config.json").unlink()


@pytest.mark.parametrize(
    ("damage", "keys", "cause"),
    [
        (_drop_a_tensor, {}, "no tensor model.visual.merger.norm.bias"),
        (_drop_the_processor, {}, "no preprocessor_config.json"),
        (None, {"mm_processor_kwargs": {"max_pixel": 5}}, "the nearest valid key is 'max_pixels'"),
        pytest.param(None, {"mm_processor_kwargs": {"patch_size": 14}}, "config.json implies 4", marks=FULL),
        pytest.param(None, {"limit_mm_per_prompt": {"images": 1}}, "unknown key 'images'", marks=FULL),
    ],
)
def test_a_faulty_tower_stops_only_a_model_that_needs_it(load, seeing, tmp_path, caplog, damage, keys, cause):
    caplog.set_level(logging.INFO)
    optional, needed = (shutil.copytree(seeing(name), tmp_path / name) for name in ("qwen3.5", "qwen3-vl"))
    for folder in (optional, needed) if damage else ():
        damage(folder)
    assert load(optional, enforce_eager=True, **keys).generate("the", GREEDY)[0].token_ids
    assert cause in caplog.text
    with pytest.raises(ConfigError, match=f"{cause}.*'language_model_only'"):
        load(needed, **keys)


def test_the_estimate_of_the_weights_is_close(seeing, load_seeing):
    for name, prefixes in (
        ("qwen3-vl", "model.visual."),
        ("idefics3", ("model.vision_model.", "model.conn")),
    ):
        stored = images.model_of(seeing(name)).state_dict()
        actual = sum(tensor.nbytes for key, tensor in stored.items() if key.startswith(prefixes))
        assert actual <= load_seeing(name)._engine.runner.tower.sizes.weight_bytes < 1.02 * actual
