"""What every accelerator platform must get right, emulated or real."""

import math
import re
from collections import Counter
from functools import partial

import torch

from npu_runtime import SamplingParams
from tests.support import drafts, heads, int8_cache, oracle
from tests.support.block_heads import write_drafter
from tests.support.checkpoints import random_prompts
from tests.support.draft_logits import check_head

ALL_OPTIONS = {
    "top_k": 20,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.2,
    "min_tokens": 2,
    "logprobs": 2,
}
# Chunks that end inside blocks, and a batch that no graph size fits exactly.
CROWDED = {
    "max_num_seqs": 5,
    "max_num_batched_tokens": 100,
    "max_model_len": 512,
    "num_gpu_blocks_override": 40,
}
METHODS = ["mtp", "eagle", "eagle3", "ngram", "suffix"]
FIXED_DEPTH = {"num_speculative_tokens": 3, "adaptive_depth": False}
TWO_SIZES = {"compilation_config": {"cudagraph_capture_sizes": [2, 5]}}
AUTO_SIZES = CROWDED | {"max_num_batched_tokens": 64, "compilation_config": {"cudagraph_capture_sizes": [5]}}


def dtype_of(llm):
    return str(llm._engine.runner.platform.ops.dtype).removeprefix("torch.")


def tolerance_of(llm):
    share = oracle.TOLERANCES[dtype_of(llm)]
    return max(share, int8_cache.TOLERANCE) if llm._engine.runner.caches.spec.kv.int8 else share


def check_crowded_batch(llm, folder, new_tokens=12):
    """Batching, chunked prefill, a prefix hit, a new block while decoding, and requests that leave early."""
    shared, edge, short, single = random_prompts(140, 124, 7, 1)
    prompts = [short, shared, edge, single, shared[:135] + short]
    params = [
        SamplingParams(temperature=0, max_tokens=new_tokens - fewer, logprobs=5, ignore_eos=True)
        for fewer in (0, 2, 0, 7, 1)
    ]
    completions = llm.generate(prompts, params)
    # A recurrent model keeps its state at the last block boundary 16 tokens or more before the end.
    block_size = llm._engine.runner.limits.block_size
    kept_state = (len(shared) - 16) // block_size * block_size
    assert llm.stats.prefix_hit_tokens == (kept_state if llm._engine.runner.caches.states else 128)
    dtype = dtype_of(llm)
    for prompt, completion in zip(prompts, completions, strict=True):
        oracle.check_greedy_completion(folder, dtype, tolerance_of(llm), prompt, completion)


def check_sampling_options(llm):
    """Each option shows its effect, alone in its own graph variant and in a batch with all the others."""
    (prompt,) = random_prompts(9)

    def params(**keys):
        return SamplingParams(**{"max_tokens": 10, "ignore_eos": True, "seed": 1, **keys})

    greedy = llm.generate([prompt], params(temperature=0))[0].token_ids
    narrowed = [params(top_k=1), params(top_p=1e-6), params(min_p=1), params(top_k=2, top_p=1e-6)]
    banning = params(temperature=0, stop_token_ids=greedy[:1], min_tokens=10)
    penalised = params(temperature=0, repetition_penalty=1e6)
    for each in narrowed:
        (ranked,) = llm.generate([prompt], each.model_copy(update={"logprobs": 1}))
        assert {next(iter(top.values())).rank for top in ranked.logprobs} == {1}
        assert llm.generate([prompt], each)[0].token_ids == ranked.token_ids
    hot, top_three = params(temperature=2, logprobs=0), params(temperature=2, top_k=3, logprobs=0)
    together = llm.generate([prompt] * 5, [hot, top_three, banning, penalised, params(**ALL_OPTIONS)])
    ranks = [max(entry.rank for top in each.logprobs for entry in top.values()) for each in together[:2]]
    assert ranks[0] > 3 >= ranks[1] > 1
    for banned in (together[2], *llm.generate([prompt], banning)):
        assert greedy[0] not in banned.token_ids
    assert len(set(together[3].token_ids) - set(prompt)) == 10
    biased, listed, *guided = llm.generate(
        [prompt] * 3,
        [
            params(logit_bias={77: 100}),
            params(allowed_token_ids=[8, 9]),
            params(structured_outputs={"regex": "z[0-9]y"}, n=2),
        ],
    )
    assert (set(biased.token_ids), set(listed.token_ids) <= {8, 9}) == ({77}, True)
    assert [each.text[::2] for each in guided] == ["zy"] * 2


def check_speculation(load, folder, settings, monkeypatch, chances_right=(0.75,), **keys):
    """Right and wrong drafts, in a batch that shrinks, with a request that decodes into a new block."""
    prompts = random_prompts(120, 7, 1, 3)
    params = [
        SamplingParams(temperature=0, max_tokens=count, logprobs=5, ignore_eos=True) for count in (16, 9, 13)
    ]
    params.append(SamplingParams(seed=1, max_tokens=9, ignore_eos=True))
    # The scripted drafts come from these tokens, so they must be computed in the same dtype.
    same_dtype = {"dtype": keys["dtype"]} if "dtype" in keys else {}
    expected = load(enforce_eager=True, **same_dtype).generate(prompts, params)
    drafts.let_scripts_overrule_heads(monkeypatch)
    llm = load(speculative_config=settings | FIXED_DEPTH, **keys)
    checked = (folder, dtype_of(llm), tolerance_of(llm))
    for chance_right in chances_right:
        before = llm.stats
        with monkeypatch.context() as patch:
            drafts.script(llm, patch, prompts, expected, chance_right)
            *greedy, sampled = llm.generate(prompts, params)
        deepest = llm.stats.accepted_by_position[2] - before.accepted_by_position[2]
        assert (deepest > 0) == (chance_right > 0)
        assert chance_right == 1 or deepest < (llm.stats.drafted_tokens - before.drafted_tokens) / 3
        for prompt, completion in zip(prompts, greedy, strict=False):
            oracle.check_greedy_completion(*checked, prompt, completion)
        oracle.check_seeded_completion(*checked, prompts[-1], sampled, seed=1)
    return llm


def check_proposer(load, source, method, tmp_path, monkeypatch):
    """With drafts that are mixed, always right and always wrong."""
    folder, settings = source, {"method": method}
    if method not in ("ngram", "suffix"):
        folder = tmp_path / "with a head"
        _, settings = heads.add_head(source, folder, method)
    check_speculation(partial(load, folder), folder, settings, monkeypatch, chances_right=(0.75, 1, 0))


def check_draft_logits(load, head, settings, monkeypatch):
    def logged(eager):
        with monkeypatch.context() as patch:
            log = drafts.DraftLog(patch)
            llm = load(speculative_config=settings | FIXED_DEPTH, dtype="float16", enforce_eager=eager)
            entries = log.follow(llm, patch)
            llm.generate(
                random_prompts(2, 9, 5), SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
            )
        assert (llm.stats.replayed_steps == 0) == eager
        return entries

    replayed = logged(eager=False)
    assert [entry[:2] for entry in replayed] == [entry[:2] for entry in logged(eager=True)]
    head.round_to(torch.float16)
    for token_ids, drafted, logits in replayed:
        expected = head.draft_logits(token_ids, drafted)
        errors = (logits - expected).abs().amax(1) / expected.abs().max()
        assert errors.max() <= oracle.TOLERANCES["float16"], errors


def count_steps(llm, memory, prompt_len=5, **keys):
    """What the host does in a request's first step, and in one of its decode steps."""
    stream = llm.stream(
        random_prompts(prompt_len)[0], SamplingParams(**{"ignore_eos": True, "seed": 0, **keys})
    )
    counts = []
    for _ in range(3):
        memory.counts.clear()
        next(stream)
        counts.append(Counter(memory.counts))
    stream.close()
    # The second starts two steps: its own, and the one that runs ahead.
    return counts[::2]


def check_auto(load, folder, head, settings, monkeypatch, **keys):
    """Guesses, further rows, and drafts beside a prefill and under a grammar, at changing depths."""
    prompts = random_prompts(7, 1, 120)
    params = [
        SamplingParams(temperature=0, max_tokens=count, logprobs=5, ignore_eos=True) for count in (22, 18, 9)
    ]
    guided = SamplingParams(seed=1, structured_outputs={"regex": "[0-9]{2}-abc-[0-9]{3}"})
    keys = {"dtype": "float16", **AUTO_SIZES, **keys}
    expected = load(dtype=keys["dtype"], enforce_eager=True, **CROWDED).generate(prompts, params)
    llm = load(speculative_config=settings | {"method": "auto", "num_speculative_tokens": 5}, **keys)
    drafts.choose_depths_at_random(llm, monkeypatch)
    guesses = drafts.guesses_of(llm, monkeypatch)
    launched = drafts.launches_of(llm, monkeypatch)
    with monkeypatch.context() as patch:
        drafts.script(llm, patch, prompts, expected, 0.9)
        completions = llm.generate(prompts, params)
    assert any(batch.chunks for batch, depth in launched if depth)
    has_further_rows = any(each.place for batch, _ in launched for each in batch.drafts)
    assert has_further_rows != bool(llm._engine.runner.caches.states)
    for prompt, completion in zip(prompts, completions, strict=True):
        oracle.check_greedy_completion(folder, dtype_of(llm), tolerance_of(llm), prompt, completion)
    head.round_to(torch.float16)
    assert len(guesses) > 4
    for token_ids, guess in guesses:
        (logits,) = head.draft_logits(token_ids, [0])
        tolerance = tolerance_of(llm) * logits.abs().max()
        assert logits[guess.token_id] >= logits.max() - 2 * tolerance
        assert abs(math.log(guess.probability) - logits.log_softmax(0).max()) <= 2 * tolerance
    accepted = llm.stats.accepted_tokens
    assert re.fullmatch(guided.structured_outputs.regex, llm.generate(prompts[:1], guided)[0].text)
    assert llm.stats.accepted_tokens > accepted
    return llm


def check_drafter(load, folder, memory, method, tmp_path, monkeypatch, share=None, **keys):
    """A block head or a draft model: its logits, the answers, and the host's work in a step."""
    head, settings = write_drafter(folder, tmp_path, method)
    head.round_to(torch.float16)
    keys = {"dtype": "float16", **AUTO_SIZES, **keys}
    llm = check_head(load, head, settings, monkeypatch, share=share, **keys)
    (prompt,) = random_prompts(120)
    (completion,) = llm.generate(
        [prompt], SamplingParams(temperature=0, max_tokens=12, logprobs=5, ignore_eos=True)
    )
    oracle.check_greedy_completion(folder, dtype_of(llm), tolerance_of(llm), prompt, completion)
    # An engine of its own, since the one above also copies its logits out.
    llm = load(speculative_config=settings | FIXED_DEPTH, **keys)
    decode = count_steps(llm, memory, temperature=0)[1]
    assert (llm.stats.depth, decode["synchronisations"]) == (3, 1)
    assert count_steps(llm, memory, **ALL_OPTIONS)[1]["synchronisations"] == 1
    return decode
