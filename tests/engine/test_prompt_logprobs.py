"""The logprobs of a prompt's own tokens."""

from dataclasses import replace
from itertools import chain

import pytest

from npu_runtime import InvalidRequestError, NpuError, SamplingParams
from npu_runtime.platforms.capture_rules import OperatorInterceptor
from npu_runtime.platforms.host import peak_tensor_bytes
from npu_runtime.platforms.reference.platform import ReferencePlatform
from tests.emulator import hazards
from tests.emulator.memory import tensors_in
from tests.support import checkpoints, heads, sliding
from tests.support.checkpoints import CONTEXT, VOCAB_SIZE, random_prompts
from tests.support.prompt_logprobs import check_crowded_batch, check_prompt, scoring

FULL = pytest.mark.full
IN_PIECES = {"compilation_config": {"cudagraph_mode": "PIECEWISE", "cudagraph_capture_sizes": [100]}}


@pytest.fixture(scope="module")
def llm(load):
    return load(max_num_batched_tokens=64, max_logprobs=-1)


@pytest.mark.parametrize(
    ("variant", "platform", "keys"),
    [
        ("llama", "cpu", {}),
        ("qwen3.5", "cpu", {"enforce_eager": True}),
        ("granite-moe", "reference", IN_PIECES),
        pytest.param("llama", "cpu", {"max_num_seqs": 1}, marks=FULL),
        pytest.param("llama-biased", "reference", {"enforce_eager": True}, marks=FULL),
        pytest.param("deepseek-v3", "cpu", {}, marks=FULL),
        pytest.param("qwen3.5-moe", "cpu", {}, marks=FULL),
    ],
)
def test_they_agree_with_transformers(load, tiny, variant, platform, keys):
    llm = load(variant, platform=platform, max_num_batched_tokens=100, **keys)
    check_crowded_batch(llm, tiny(variant))
    if keys is IN_PIECES:
        assert llm.stats.eager_steps == 0


def test_a_sliding_window_agrees_with_transformers(load, tmp_path):
    folder = sliding.write(tmp_path, "sliding-first")
    check_crowded_batch(load(folder, max_num_batched_tokens=40), folder)


@pytest.mark.parametrize("variant", ["llama", "qwen3.5"])
@pytest.mark.parametrize("chunk", [1, 23])
def test_they_are_the_bits_that_decoding_gave(load, variant, chunk):
    llm = load(variant, max_num_batched_tokens=chunk, max_num_seqs=min(chunk, 4))
    prompts = random_prompts(5, 1, 19)
    answers = llm.generate(prompts, SamplingParams(seed=1, max_tokens=50, ignore_eos=True, logprobs=4))
    texts = [prompt + answer.token_ids for prompt, answer in zip(prompts, answers, strict=True)]
    for prompt, answer, scored in zip(prompts, answers, llm.generate(texts, scoring(4)), strict=True):
        assert scored.prompt_logprobs[len(prompt) :] == answer.logprobs


@pytest.mark.parametrize("variant", ["llama", "qwen3.5"])
def test_a_scored_prompt_skips_no_prefix_but_leaves_one(load, variant):
    llm = load(variant)
    (prompt,) = random_prompts(90)
    (first,) = llm.generate([prompt], scoring())
    (plain,) = llm.generate([prompt], scoring(None))
    assert plain.num_cached_tokens >= 64
    assert plain.token_ids == first.token_ids
    (again,) = llm.generate([prompt], scoring())
    assert (again, again.num_cached_tokens) == (first, 0)


@pytest.mark.parametrize("variant", ["llama", "qwen3.5"])
@pytest.mark.parametrize("caching", [True, False])
def test_a_preemption_at_any_step_changes_nothing(load, variant, caching):
    engine = load(variant, max_num_batched_tokens=24, enable_prefix_caching=caching)._engine
    (prompt,) = random_prompts(100)
    outputs = []
    # The last never comes. Before it, the request is preempted in its prefill and then while it decodes.
    for preempted_after in (*range(1, 8), 100):
        (request,) = engine.intake.accept(prompt, scoring(max_tokens=5, cache_salt=str(preempted_after)))
        engine.add(request)
        steps = 0
        while engine.has_work:
            engine.step()
            steps += 1
            if steps == preempted_after:
                engine._schedulers[0].preempt(request.sequence)
        outputs.append(request.take_output())
    assert engine.stats.preemptions == 7
    assert (engine.stats.prefix_hit_tokens > 0) == caching
    assert len(outputs[-1].prompt_logprobs) == len(prompt)
    assert outputs[:-1] == outputs[-1:] * 7
    assert {output.num_cached_tokens for output in outputs} == {0}


@pytest.mark.parametrize(
    "method", ["ngram", "mtp", pytest.param("eagle", marks=FULL), pytest.param("eagle3", marks=FULL)]
)
def test_speculation_changes_no_bit(load, tiny, tmp_path, method):
    folder = tiny("qwen3.5" if method == "mtp" else "llama")
    settings = {"method": method}
    if method == "eagle3":
        folder = checkpoints.write(tmp_path / "source", "llama", num_hidden_layers=5)
    if method != "ngram":
        _, settings = heads.add_head(folder, tmp_path / "model", method)
        folder = tmp_path / "model"
    prompts = [prompt * 3 for prompt in random_prompts(3, 20, 9)]
    params = scoring(max_tokens=30)
    settings |= {"num_speculative_tokens": 2, "adaptive_depth": False}
    llm = load(folder, speculative_config=settings, max_num_batched_tokens=24)
    assert llm.generate(prompts, params) == load(folder).generate(prompts, params)
    assert llm.stats.drafted_tokens > 0


@pytest.mark.parametrize("length", [1, 2, 65, 150])
def test_a_stream_has_each_once_and_before_any_token(llm, length):
    (prompt,) = random_prompts(length)
    parts = list(llm.stream(prompt, scoring(n=3)))
    pieces = [part.prompt_logprobs or [] for part in parts]
    first_token = next(place for place, part in enumerate(parts) if part.token_ids)
    assert not any(pieces[first_token + 1 :])
    assert max(map(len, pieces)) <= 65
    assert list(chain(*pieces)) == llm.generate([prompt], scoring())[0].prompt_logprobs


def test_the_answers_to_one_prompt_share_its_scores_and_its_blocks(llm, tiny):
    (prompt,) = random_prompts(70)
    hits = llm.stats.prefix_hit_tokens
    answers = llm.generate([prompt], scoring(n=3, cache_salt="shared"))
    assert llm.stats.prefix_hit_tokens - hits == 2 * 64
    check_prompt(tiny(), prompt, answers[0].prompt_logprobs, 3)
    assert [replace(answer, index=0) for answer in answers] == answers[:1] * 3


def test_a_prompt_may_fill_the_context_but_for_one_token(llm, tiny):
    """That is what lm-evaluation-harness sends when its `max_length` is `max_model_len`."""
    (prompt,) = random_prompts(CONTEXT - 1)
    (completion,) = llm.generate([prompt], scoring(1, max_tokens=1))
    check_prompt(tiny(), prompt, completion.prompt_logprobs, 1)
    assert len(completion.token_ids) == 1


def test_the_whole_vocabulary_comes_in_small_pieces(llm):
    (prompt,) = random_prompts(60)
    pieces = [part.prompt_logprobs for part in llm.stream(prompt, scoring(-1))]
    assert [len(entries) for entries in list(chain(*pieces))[1:]] == [VOCAB_SIZE] * 59
    assert max(map(len, pieces)) <= 1 + 8192 // VOCAB_SIZE


def test_logits_are_computed_a_few_rows_at_a_time(load):
    llm = load(platform="reference", enforce_eager=True, max_num_batched_tokens=200)
    rows = []

    def note_logits(operator, args, kwargs):
        output = operator(*args, **kwargs)
        if not operator.is_view:
            rows.extend(len(each) for each in tensors_in(output) if each.shape[1:] == (VOCAB_SIZE,))
        return output

    with OperatorInterceptor(note_logits):
        llm.generate(random_prompts(200), scoring(None))
        assert max(rows) == 1
        llm.generate(random_prompts(200), scoring())
        assert max(rows) == 16


def test_scoring_takes_no_more_memory_than_the_profile_run_measured(load, tmp_path, monkeypatch):
    measured = []
    cache_budget = ReferencePlatform.cache_budget

    def noting(platform, step):
        measured.append(step.largest)
        return cache_budget(platform, step)

    monkeypatch.setattr(ReferencePlatform, "cache_budget", noting)
    # With one seat and a large vocabulary, the logits of a slice outweigh all the rest of a step.
    folder = checkpoints.write(tmp_path, "llama", vocab_size=20_000)
    llm = load(folder, platform="reference", enforce_eager=True, max_num_seqs=1, max_num_batched_tokens=64)
    peak = peak_tensor_bytes(lambda: llm.generate(random_prompts(130), scoring(20)))
    assert peak <= measured[0]


@pytest.mark.parametrize("count", [3, -1])
def test_max_logprobs_applies(load, count):
    with pytest.raises(InvalidRequestError, match=r"'prompt_logprobs' asks for .* 'max_logprobs' .* 2"):
        load(max_logprobs=2, enforce_eager=True).generate("a b", scoring(count))


def test_a_prompt_with_logits_that_are_not_finite_fails_alone(load, tiny, tmp_path):
    # The window leaves the last token's logits finite, so only the prompt's own scores can show the fault.
    source = sliding.write(tmp_path / "source", "sliding-first", layer_types=["sliding_attention"] * 3)
    engine = hazards.load_poisoned(load, source, tmp_path / "model")._engine
    (prompt,) = random_prompts(200)
    (poisoned,) = engine.intake.accept([hazards.POISON, *prompt], scoring())
    (healthy,) = engine.intake.accept(prompt, scoring(min_tokens=3))
    for request in (poisoned, healthy):
        engine.add(request)
    while engine.has_work:
        engine.step()
    assert isinstance(poisoned.error, NpuError)
    assert "not finite" in str(poisoned.error)
    check_prompt(source, prompt, healthy.take_output().prompt_logprobs, 3)


@pytest.mark.parametrize(
    "write_tokenizer", [checkpoints.write_byte_level_tokenizer, checkpoints.write_sentencepiece_tokenizer]
)
def test_the_entries_spell_the_prompts_bytes(load, tmp_path, write_tokenizer):
    write_tokenizer(checkpoints.write(tmp_path, "llama"))
    text = "the 🦀 jumps\tover é\N{SOFT HYPHEN} 日本 \N{REPLACEMENT CHARACTER} dog"
    llm = load(tmp_path, enforce_eager=True)
    (completion,) = llm.generate(f"<s>{text}", scoring(0))
    own = [entry for entries in completion.prompt_logprobs[1:] for entry in entries.values()]
    assert b"".join(bytes(each.bytes or each.decoded_token.encode()) for each in own).strip() == text.encode()
    assert all((each.bytes is None) == each.decoded_token.isascii() for each in own)


def test_cached_tokens_count_only_what_earlier_requests_left(load):
    llm = load()
    (prompt,) = random_prompts(64)

    def cached(prompt):
        return [each.num_cached_tokens for each in llm.generate([prompt], SamplingParams(n=2, max_tokens=2))]

    assert cached(prompt) == [0, 0]
    # The last token is always computed, and so is the rest of its block.
    assert cached(prompt) == [48, 48]
    assert cached([*prompt, 5]) == [64, 64]
