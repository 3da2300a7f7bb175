"""Gives a model an MTP head within a time budget: it writes texts, and the head learns from them."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.checkpoint.download import checkpoint_folder
from npu_runtime.config import EngineConfig
from npu_runtime.engine.engine import Engine
from npu_runtime.errors import ConfigError
from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.runner.runner import Runner
from npu_runtime.speculation.head_format import HeadConfig
from npu_runtime.training.distillation import Distiller, endless_pages
from npu_runtime.training.generation import LONGEST_TEXT, Text, Writer
from npu_runtime.training.head import TrainableHead
from npu_runtime.training.workspace import Workspace

_WRITING_SHARE = 0.6
_SAVE_SECONDS = 60
_MOST_TEXT_BYTES = 8 << 30
_HELD_OUT_EVERY, _MOST_HELD_OUT = 20, 64
_STREAMS = 48
_LARGEST_HEAD_SIZE = 128
_ROWS_AT_ONCE = 1024

# Takes the seconds spent in all, and a few words.
Progress = Callable[[float, str], None]


class Outcome(NamedTuple):
    tokens: int
    agreement: float


@dataclass(frozen=True)
class Training:
    config: EngineConfig
    folder: Path
    seconds: float
    draft_vocab_size: int
    prompts: list[str]
    report: Progress

    def run(self) -> Outcome:
        if self.config.world_size > 1:
            raise ConfigError("a head is trained on one device; remove the parallel sizes from model.json")
        folder = checkpoint_folder(self.config)
        # A revision has no effect on a folder.
        is_folder = Path(self.config.model).is_dir()
        model = str(folder.resolve()) if is_folder else self.config.model
        revision = None if is_folder else self.config.revision
        workspace = Workspace(self.folder, model, revision, self.config.hf_overrides)
        checkpoint = Checkpoint(folder, self.config.hf_overrides)
        engine = Engine(self._engine_config(checkpoint.architecture.spec), checkpoint)
        workspace.add_time()
        self._write_texts(engine, workspace)
        texts = workspace.texts()
        if len(texts) < 2:
            raise ConfigError(
                "the model wrote too little in this time; run the command again with more minutes"
            )
        with engine.runner.platform.activate():
            return self._learn(engine.runner, workspace, texts)

    def _engine_config(self, spec: DecoderSpec) -> EngineConfig:
        # The recorder finds a text's hidden states by its cache blocks, so no window may free them.
        config = self.config.model_copy(update={"disable_sliding_window": True})
        max_context = spec.as_served(config).max_context
        return config.model_copy(
            update={
                "enforce_eager": True,
                "speculative_config": None,
                "max_model_len": min(config.max_model_len or max_context, max_context, LONGEST_TEXT),
                "max_num_seqs": self.config.max_num_seqs or _STREAMS,
            }
        )

    def _write_texts(self, engine: Engine, workspace: Workspace) -> None:
        writer = Writer(engine, self.prompts, seed=workspace.text_bytes())
        while (
            left := self.seconds * _WRITING_SHARE - workspace.spent.writing_seconds
        ) > 0 and workspace.text_bytes() < _MOST_TEXT_BYTES:
            texts: list[Text] = []
            for elapsed in _for_seconds(min(left, _SAVE_SECONDS)):
                texts += writer.step()
                self._show(workspace, elapsed, "writing texts")
            workspace.add_texts(texts)
            workspace.add_time(writing=min(left, _SAVE_SECONDS))
        workspace.add_texts(list(writer.finish()))

    def _learn(self, runner: Runner, workspace: Workspace, texts: list[Text]) -> Outcome:
        held_out = texts[::_HELD_OUT_EVERY][:_MOST_HELD_OUT]
        lessons = [text for text in texts if not any(text is each for each in held_out)]
        config = _head_config(runner.model.spec, self.config.model, self.draft_vocab_size)
        if (self.folder / "config.json").exists():
            # The saved parameters fit the positions that they were trained with.
            config = config.model_copy(update={"rope_theta": HeadConfig.read(self.folder).rope_theta})
        embedding, logit_head = _read_ends(runner)
        draft_ids = _commonest_tokens(lessons, config)
        vocabulary = {
            "lm_head.weight": logit_head.cpu()[draft_ids],
            "d2t": draft_ids - torch.arange(len(draft_ids)),
        }
        head = _start_head(config, workspace, lessons).to(embedding.device)
        distiller = Distiller(head, embedding, logit_head, draft_ids.to(embedding.device))

        # A run that has no time left may still change the draft vocabulary.
        workspace.save_head(config, head.state_dict(), vocabulary)
        budget, source = self.seconds * (1 - _WRITING_SHARE), random.Random(workspace.spent.learning_seconds)
        endless = endless_pages(lessons, source)
        while (left := budget - workspace.spent.learning_seconds) > 0:
            for elapsed in _for_seconds(min(left, _SAVE_SECONDS)):
                loss = distiller.learn(endless, (workspace.spent.learning_seconds + elapsed) / budget)
                self._show(workspace, elapsed, f"learning, loss {loss:.2f}")
            workspace.save_head(config, head.state_dict(), vocabulary)
            workspace.add_time(learning=min(left, _SAVE_SECONDS))
        return Outcome(sum(len(text.token_ids) for text in lessons), distiller.agreement(held_out))

    def _show(self, workspace: Workspace, elapsed: float, activity: str) -> None:
        self.report(workspace.spent.writing_seconds + workspace.spent.learning_seconds + elapsed, activity)


def _for_seconds(seconds: float) -> Iterator[float]:
    started = time.monotonic()
    while (elapsed := time.monotonic() - started) < seconds:
        yield elapsed


def _head_config(spec: DecoderSpec, model: str, draft_vocab_size: int) -> HeadConfig:
    """With the model's own head counts, so that it splits over the same ranks."""
    width, attention = spec.hidden_size, spec.find(AttentionSpec)
    heads = attention.heads if attention else 1 << max(width // _LARGEST_HEAD_SIZE, 1).bit_length() - 1
    return HeadConfig(
        format="triton-npu-mtp",
        version=1,
        trained_for=model,
        vocab_size=spec.vocab_size,
        draft_vocab_size=min(draft_vocab_size, spec.vocab_size),
        hidden_size=width,
        inner_size=-(-width // 32) * 64,
        heads=heads,
        kv_heads=attention.kv_heads if attention else 1,
        head_size=min(attention.head_size, _LARGEST_HEAD_SIZE) if attention else _LARGEST_HEAD_SIZE,
        rope_theta=1e6,
        epsilon=1e-6,
    )


def _read_ends(runner: Runner) -> tuple[Tensor, Tensor]:
    """The embedding and the logit head as [vocabulary, width], through the model, whatever their layout."""
    model, ops = runner.model, runner.platform.ops
    token_ids = torch.arange(model.spec.vocab_size, dtype=torch.int32, device=ops.device)
    identity = ops.place(torch.eye(model.spec.hidden_size))
    embedding = torch.cat([model.embedding(rows).float().clone() for rows in token_ids.split(_ROWS_AT_ONCE)])
    bias = model.logits(ops.place(torch.zeros(1, model.spec.hidden_size))).float().clone()
    return embedding, (model.logits(identity).float() - bias).T.contiguous()


def _commonest_tokens(texts: list[Text], config: HeadConfig) -> Tensor:
    """Among tokens that never came up, the lower ids are the commoner ones in most tokenizers."""
    counts = torch.cat([text.token_ids for text in texts]).bincount(minlength=config.vocab_size)
    return counts.argsort(descending=True, stable=True)[: config.draft_vocab_size].sort().values


def _start_head(config: HeadConfig, workspace: Workspace, texts: list[Text]) -> TrainableHead:
    torch.manual_seed(0)
    head = TrainableHead(config)
    if parameters := workspace.parameters():
        head.load_state_dict(parameters)
    else:
        # Its output then has the scale of the model's states, feature by feature.
        head.norm.weight.data = (
            torch.cat([text.hidden for text in texts[:_MOST_HELD_OUT]]).float().square().mean(0).sqrt()
        )
    return head
