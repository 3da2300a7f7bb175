"""Compares the logits of any kind of head, as a step and its graph compute them, with an oracle's."""

from typing import NamedTuple

import torch

from npu_runtime import SamplingParams
from npu_runtime.runner.runner import Runner
from npu_runtime.speculation.proposer import Suggestion
from tests.support import drafts, oracle
from tests.support.checkpoints import random_prompts

# Chunked prompts, and few enough blocks for the checks to be quick.
SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 96, "num_gpu_blocks_override": 30}


class Drafted(NamedTuple):
    sequence: object
    position: int
    known: int  # how many of the drafts came from the host
    drafts: list
    logits: torch.Tensor


class LogitLog:
    """Create it before the engine. The logits are those that each call of `likeliest` gets."""

    def __init__(self, monkeypatch):
        self.entries = []
        start = Runner.__init__
        launch = Runner.launch

        def start_with_tables(runner, *arguments):
            start(runner, *arguments)
            self._watch(runner)

        def launch_and_read(runner, batch, depth):
            launch(runner, batch, depth)
            if runner.limits.head_drafts(depth):
                with runner.platform.activate():
                    self._read(batch, depth)

        monkeypatch.setattr(Runner, "__init__", start_with_tables)
        monkeypatch.setattr(Runner, "launch", launch_and_read)

    def _watch(self, runner):
        ops = runner.platform.ops
        head = runner.head
        limits = runner.limits
        self._tables = [ops.allocate_rows(limits.max_num_seqs, limits.vocab_size) for _ in range(15)]
        self._token_ids = ops.zeros((limits.max_num_batched_tokens, 1), torch.int32)
        rows = ops.place_integers(torch.arange(limits.max_num_batched_tokens, dtype=torch.int32))

        def draft(step, cache):
            tables = iter(self._tables)

            def likeliest(logits, token_ids):
                self._width = logits.shape[1]
                # A block's drafts may come at once, place by place.
                for place in logits.split(len(step.query_ends)):
                    ops.copy_rows(next(tables)[: len(place), : self._width], place)
                return type(ops).likeliest(ops, logits, token_ids)

            ops.likeliest = likeliest
            token_ids = type(head).draft(head, step, cache)
            del ops.likeliest
            ops.write_rows(self._token_ids, rows[: len(token_ids)], token_ids[:, None])
            return token_ids

        head.draft = draft

    def _read(self, batch, depth):
        token_ids = self._token_ids.cpu()[:, 0].tolist()
        logits = torch.stack([table.cpu()[:, : self._width].float() for table in self._tables[:depth]], 1)
        for row, (sequence, own) in enumerate(zip(batch.decoding, batch.drafts, strict=True)):
            drafted = token_ids[row * (1 + depth) + 1 :][:depth]
            if not own.place:
                entry = Drafted(sequence, batch.positions[row], len(own.token_ids), drafted, logits[row])
                self.entries.append(entry)

    def check(self, head, dtype="float32", most=12, share=None):
        """Checks up to `most` of the entries, evenly spread."""
        entries = [each for each in self.entries if each.position < len(each.sequence.token_ids)]
        assert len(entries) > 3
        for sequence, position, known, drafted, logits in entries[:: -(-len(entries) // most)]:
            own_drafts = head.tokens_of(logits)
            assert drafted[known:] == own_drafts[known:]
            expected = head.draft_logits(sequence.token_ids[: position + 1], own_drafts)
            error = (logits - expected).abs().max() / expected.abs().max()
            assert error <= (share or oracle.TOLERANCES[dtype]), (position, error)


def check_head(load, head, settings, monkeypatch, depth=3, share=None, **keys):
    """With a prefix hit, a prompt of one token, and drafts beside prefills. Returns the engine."""
    shared, short, single = random_prompts(50, 14, 1)
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    fixed = {"num_speculative_tokens": depth, "adaptive_depth": False}
    with monkeypatch.context() as patch:
        log = LogitLog(patch)
        llm = load(speculative_config=settings | fixed, **SIZES | keys)
        llm.generate([shared, short, single, shared[:49] + short], params)
    log.check(head, keys.get("dtype", "float32"), share=share)
    return llm


def check_beside_lookup(load, head, settings, monkeypatch, share=None, **keys):
    """Under `auto`, for a head that does not guess. Returns the completions, and those without drafts.

    The head drafts after steps of any depth, after further rows, and after the lookup's drafts.
    """
    prompts = random_prompts(7, 1, 50)
    params = [
        SamplingParams(temperature=0, max_tokens=count, logprobs=2, ignore_eos=True) for count in (40, 30, 9)
    ]
    keys = SIZES | {"max_num_seqs": 6} | keys
    expected = load(**keys | {"enforce_eager": True}).generate(prompts, params)
    with monkeypatch.context() as patch:
        log = LogitLog(patch)
        llm = load(speculative_config=settings | {"method": "auto", "num_speculative_tokens": 7}, **keys)
        drafts.choose_depths_at_random(llm, patch, (0, 1, 2, 3, 5, 7))
        drafts.script(llm, patch, prompts, expected, 0.8)
        proposer = llm._engine.speculator.proposer
        suggest = proposer.suggest
        # The lookup finds nothing at every third position.
        patch.setattr(
            proposer, "suggest", lambda *asked: suggest(*asked) if len(asked[1]) % 3 else Suggestion()
        )
        drafts.let_scripts_overrule_heads(patch)
        launched = drafts.launches_of(llm, patch)
        completions = llm.generate(prompts, params)
    assert any(batch.chunks for batch, depth in launched if depth)
    assert any(each.place for batch, depth in launched if depth for each in batch.drafts)
    assert {bool(each.known) for each in log.entries} == {False, True}
    log.check(head, keys.get("dtype", "float32"), most=24, share=share)
    return completions, expected
