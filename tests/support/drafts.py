"""Drafts of a chosen quality, and a look at those that a step makes."""

import random

import torch

from npu_runtime.runner.runner import Runner
from npu_runtime.speculation.drafter import Drafter
from npu_runtime.speculation.proposer import Suggestion
from tests.support.checkpoints import VOCAB_SIZE


def script(llm, monkeypatch, prompts, completions, chance_right):
    """Makes each draft the expected token with this chance. A head still runs, but the script has the say."""
    source = random.Random(0)
    texts = {
        tuple(prompt): prompt + each.token_ids for prompt, each in zip(prompts, completions, strict=True)
    }

    def suggest(sequence, token_ids, depth, salt):
        following = texts[tuple(token_ids[: sequence.prompt_len])][len(token_ids) :][:depth]
        drafts = [
            token if source.random() < chance_right else (token + 1) % VOCAB_SIZE for token in following
        ]
        return Suggestion(range(len(drafts)), drafts)

    monkeypatch.setattr(llm._engine.speculator.proposer, "suggest", suggest)


def let_scripts_overrule_heads(monkeypatch):
    """Call before loading, so that graphs capture it."""
    draft = Drafter.draft
    monkeypatch.setattr(
        Drafter, "draft", lambda drafter, step, cache: (draft(drafter, step, cache), step.token_ids)[1]
    )


class DraftLog:
    """Makes heads leave their logits in tables, as part of the step and its graph. Create it first."""

    def __init__(self, monkeypatch):
        self._tables, self._rows = {}, None
        start, draft = Runner.__init__, Drafter.draft

        def allocate_tables(runner, model, limits, caches, *rest):
            start(runner, model, limits, caches, *rest)
            if runner.head:
                ops, rows = runner.platform.ops, caches.layout.slot_rows
                self._tables = [
                    ops.allocate_rows(rows, runner.head._head.logits.vocab_size) for _ in range(15)
                ]
                self._drafts = ops.zeros((rows, 1), torch.int32)

        def draft_and_log(drafter, step, cache):
            ops, head, tables = drafter._ops, drafter._head, iter(self._tables)
            logits = head.logits
            head.logits = lambda x: (out := logits(x), ops.write_rows(next(tables), step.state_slots, out))[0]
            token_ids = draft(drafter, step, cache)
            head.logits = logits
            ops.write_rows(self._drafts, step.row_slots, token_ids[:, None])
            return token_ids

        monkeypatch.setattr(Runner, "__init__", allocate_tables)
        monkeypatch.setattr(Drafter, "draft", draft_and_log)

    def follow(self, llm, monkeypatch):
        """Returns a list that gains (tokens so far, drafts, their logits) for each sequence of each step."""
        runner, entries = llm._engine.runner, []
        launch = runner.launch

        def launch_and_read(batch, depth):
            launch(batch, depth)
            for sequence in batch.decoding if depth else ():
                slot, *later = sequence.state_slots[: 1 + depth]
                with runner.platform.activate():
                    drafts = self._drafts.cpu()[later, 0].tolist()
                    logits = torch.stack([table.cpu()[slot].float() for table in self._tables[:depth]])
                entries.append((list(sequence.token_ids), drafts, logits))

        monkeypatch.setattr(runner, "launch", launch_and_read)
        return entries
