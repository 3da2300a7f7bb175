"""Drafts of a chosen quality, and a look at those that a step makes."""

import random
from types import SimpleNamespace

import torch

from npu_runtime.runner.runner import Runner
from npu_runtime.speculation import proposals
from npu_runtime.speculation.drafter import Drafter
from npu_runtime.speculation.proposer import Suggestion
from tests.support.checkpoints import VOCAB_SIZE


def script(llm, monkeypatch, prompts, completions, chance_right):
    """Makes each draft the expected token with this chance. A head still runs, but the script has the say."""
    source = random.Random(0)
    texts = {
        tuple(prompt): prompt + each.token_ids for prompt, each in zip(prompts, completions, strict=True)
    }

    def suggest(sequence, token_ids, depth, salt, assumed):
        following = texts[tuple(token_ids[: sequence.prompt_len])][len(token_ids) + len(assumed) :][:depth]
        drafts = [
            token if source.random() < chance_right else (token + 1) % VOCAB_SIZE for token in following
        ]
        return Suggestion(range(len(drafts)), drafts)

    monkeypatch.setattr(llm._engine.speculator.proposer, "suggest", suggest)


def let_scripts_overrule_heads(monkeypatch):
    """The head's passes still run, but a lookup's drafts are preferred as if a grammar forced them."""
    monkeypatch.setattr(proposals, "_is_forced", lambda chain, place: place < len(chain.categories))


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
            verified = step.verified_tokens
            ops.write_rows(self._drafts, step.row_slots[:verified], token_ids[:verified, None])
            return token_ids

        monkeypatch.setattr(Runner, "__init__", allocate_tables)
        monkeypatch.setattr(Drafter, "draft", draft_and_log)

    def follow(self, llm, monkeypatch):
        """Returns a list that gains (tokens so far, drafts, their logits) for each sequence of each step."""
        runner, entries = llm._engine.runner, []
        speculator, unappended = llm._engine.speculator, {}
        launch, plan = runner.launch, speculator.plan

        def note_and_plan(batches, new_ids=()):
            unappended.clear()
            unappended.update(new_ids)
            return plan(batches, unappended)

        def launch_and_read(batch, depth):
            launch(batch, depth)
            for sequence in batch.decoding if depth else ():
                slot, *later = sequence.state_slots[: 1 + depth]
                with runner.platform.activate():
                    drafts = self._drafts.cpu()[later, 0].tolist()
                    logits = torch.stack([table.cpu()[slot].float() for table in self._tables[:depth]])
                entries.append((sequence.token_ids + unappended.get(sequence, []), drafts, logits))

        monkeypatch.setattr(runner, "launch", launch_and_read)
        monkeypatch.setattr(speculator, "plan", note_and_plan)
        return entries


def ignore_the_matchers_time(monkeypatch):
    monkeypatch.setattr("npu_runtime.sampling.matcher.time", SimpleNamespace(thread_time=lambda: 0))


def choose_depths_at_random(llm, monkeypatch, depths=(0, 1, 2, 3, 5)):
    """Each step gets one of these depths if it has room, and most sequences take further rows.

    Nothing depends on the clock, and prefills leave room for drafts.
    """
    ignore_the_matchers_time(monkeypatch)
    tokens = llm._engine.runner.limits.max_num_batched_tokens // 2
    monkeypatch.setattr(llm._engine._pacer, "allowance", lambda load: tokens)
    source = random.Random(0)
    policy = llm._engine.speculator._policy

    def share_rows(depth, room, forecasts):
        counts = []
        for forecast in forecasts:
            most = min(
                forecast.num_known // (1 + depth), room.most_further_rows, room.spare_rows - sum(counts)
            )
            counts.append(source.randint(0, max(most, 0)) if forecast.may_extend else 0)
        return counts

    monkeypatch.setattr(policy, "choose", lambda rooms, *_: source.choice([*rooms.keys() & depths] or [0]))
    monkeypatch.setattr(policy, "share_rows", share_rows)


def guesses_of(llm, monkeypatch):
    """Returns a list that gains a sequence's tokens and the head's guess, for each guess that is used."""
    speculator = llm._engine.speculator
    propose = speculator._propose
    choose = speculator._chooser.propose
    tokens = []
    entries = []

    def note_tokens(sequence, unappended, masks):
        tokens[:] = [*sequence.token_ids, *unappended]
        return propose(sequence, unappended, masks)

    def note_guess(look_up, band, guess, constraint):
        entries.extend([(list(tokens), guess)] if guess else [])
        return choose(look_up, band, guess, constraint)

    monkeypatch.setattr(speculator, "_propose", note_tokens)
    monkeypatch.setattr(speculator._chooser, "propose", note_guess)
    return entries


def launches_of(llm, monkeypatch):
    """Returns a list that gains the batch and the depth of each step."""
    runner = llm._engine.runner
    launch = runner.launch
    launched = []
    monkeypatch.setattr(runner, "launch", lambda *step: launched.append(step) or launch(*step))
    return launched
