"""Checks prompt logprobs against the log-softmax of transformers' logits."""

import torch

from npu_runtime import SamplingParams
from tests.support import oracle
from tests.support.checkpoints import random_prompts


def scoring(count=3, **keys):
    return SamplingParams(
        **{"prompt_logprobs": count, "temperature": 0, "max_tokens": 3, "ignore_eos": True, **keys}
    )


def check_prompt(folder, prompt, entries, count, dtype="float32"):
    """Each token comes first with its own rank, and the likeliest follow. Near ties may go either way."""
    logits = oracle.logits(folder, dtype, prompt)
    # A logprob is the difference of two logits.
    allowed = 2 * oracle.TOLERANCES[dtype] * logits.abs().max()
    assert entries[0] is None
    for expected, token_id, reported in zip(
        logits[:-1].log_softmax(-1), prompt[1:], entries[1:], strict=True
    ):
        assert next(iter(reported)) == token_id
        assert len(reported) in (count, count + 1)
        ours = torch.tensor([entry.logprob for entry in reported.values()])
        assert (ours - expected[list(reported)]).abs().max() <= allowed
        assert (ours.topk(count).values - expected.topk(count).values).abs().le(allowed).all()
        for each, entry in reported.items():
            lead = expected - expected[each]
            assert (lead > allowed).sum() < entry.rank <= (lead >= -allowed).sum()


def check_crowded_batch(llm, folder, dtype="float32"):
    """Chunks of scored prompts beside decoding rows and a prompt that is not scored, with a shared prefix."""
    shared, plain, short, pair, single = random_prompts(140, 30, 7, 2, 1)
    prompts = [plain, short, shared, single, shared[:135] + short, pair]
    counts = [None, 5, 2, 2, 0, 2]
    unscored, *scored = llm.generate(prompts, [scoring(count, logprobs=5) for count in counts])
    assert unscored.prompt_logprobs is None
    for prompt, count, completion in zip(prompts[1:], counts[1:], scored, strict=True):
        check_prompt(folder, prompt, completion.prompt_logprobs, count, dtype)
    for prompt, completion in zip(prompts, [unscored, *scored], strict=True):
        oracle.check_greedy_completion(folder, dtype, oracle.TOLERANCES[dtype], prompt, completion)
