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
from npu_runtime.training.distillation import Distiller, Vocabulary, endless_pages
from npu_runtime.training.generation import LONGEST_TEXT, Writer
from npu_runtime.training.head import TrainableHead
from npu_runtime.training.material import Material
from npu_runtime.training.recorder import Recorder, Text, unpack_taps
from npu_runtime.training.requests import OTHER_KINDS
from npu_runtime.training.workspace import Workspace

# The head then sees each text about three times.
_WRITING_SHARE = 0.4
# Of the time for writing, the most that goes to showing the model each token alone.
_TOKEN_STATES_SHARE = 0.1
_SAVE_SECONDS = 60
_MOST_TEXT_BYTES = 16 << 30
_HELD_OUT_EVERY, _MOST_HELD_OUT = 20, 64
_STREAMS = 96
_LARGEST_HEAD_SIZE = 128
_ROWS_AT_ONCE = 1024
_LEAST_FEATURE_SCALE = 0.01

# Takes the seconds spent in all, and a few words.
Progress = Callable[[float, str], None]


class Outcome(NamedTuple):
    tokens: int
    # How often a first draft is the model's likeliest token: on held-out text, and on text of other kinds.
    agreement: float
    other_agreement: float


@dataclass(frozen=True)
class Training:
    config: EngineConfig
    folder: Path
    seconds: float
    draft_vocab_size: int
    material: Material
    report: Progress

    def run(self) -> Outcome:
        if self.config.world_size > 1:
            raise ConfigError("a head is trained on one device; remove the parallel sizes from model.json")
        folder = checkpoint_folder(self.config)
        # A revision has no effect on a folder.
        is_folder = Path(self.config.model).is_dir()
        model = str(folder.resolve()) if is_folder else self.config.model
        revision = None if is_folder else self.config.revision
        checkpoint = Checkpoint(folder, self.config.hf_overrides)
        spec = checkpoint.architecture.spec
        workspace = Workspace(self.folder, model, revision, self.config.hf_overrides, _taps_of(spec))
        engine = Engine(self._engine_config(spec), checkpoint)
        workspace.add_time()
        recorder = Recorder(engine, workspace.spent.taps)
        token_states = self._token_states(recorder, workspace)
        self._write_texts(Writer(recorder, self.material, seed=workspace.text_bytes()), workspace)
        texts = workspace.texts()
        if len(texts) < 2:
            raise ConfigError(
                "the model wrote too little in this time; run the command again with more minutes"
            )
        held_out = texts[::_HELD_OUT_EVERY][:_MOST_HELD_OUT]
        lessons = [text for text in texts if not any(text is each for each in held_out)]
        others = recorder.answers_to(OTHER_KINDS)
        with engine.runner.platform.activate():
            distiller = self._learn(engine.runner, workspace, lessons, token_states)
            agreement = distiller.agreement([(text, 0) for text in held_out])
            return Outcome(
                sum(len(text.token_ids) for text in lessons), agreement, distiller.agreement(others)
            )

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

    def _token_states(self, recorder: Recorder, workspace: Workspace) -> Tensor:
        """What the model makes of each token alone. A head could not learn that of rare tokens from texts."""
        states = workspace.token_states()
        if states is None:
            spec = recorder.engine.runner.model.spec
            states = torch.zeros(spec.vocab_size, spec.hidden_size, dtype=torch.float16)
        seconds = (self.seconds * _WRITING_SHARE - workspace.spent.writing_seconds) * _TOKEN_STATES_SHARE
        if workspace.spent.taps and seconds > 0 and not states[-1].any():
            started = time.monotonic()
            self._show(workspace, 0, "reading the vocabulary")
            recorder.fill_token_states(states, seconds)
            workspace.save_token_states(states)
            workspace.add_time(writing=min(time.monotonic() - started, seconds))
        return states

    def _write_texts(self, writer: Writer, workspace: Workspace) -> None:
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

    def _learn(
        self, runner: Runner, workspace: Workspace, lessons: list[Text], token_states: Tensor
    ) -> Distiller:
        config = _head_config(
            runner.model.spec, self.config.model, self.draft_vocab_size, workspace.spent.taps
        )
        if (self.folder / "config.json").exists():
            # The saved parameters fit the positions that they were trained with.
            config = config.model_copy(update={"rope_theta": HeadConfig.read(self.folder).rope_theta})
        embedding, logit_head = _read_ends(runner)
        device = embedding.device
        by_frequency = _commonest_tokens(lessons, config).to(device)
        vocabulary = Vocabulary(embedding, token_states.to(device), logit_head, by_frequency)
        head = _start_head(config, workspace, lessons).to(device)
        distiller = Distiller(head, vocabulary)

        def save() -> None:
            workspace.save_head(config, head.state_dict(), _vocabulary_tensors(config, head, vocabulary))

        # A run that has no time left may still change the draft vocabulary.
        save()
        budget = self.seconds * (1 - _WRITING_SHARE)
        endless = endless_pages(lessons, random.Random(workspace.spent.learning_seconds))
        while (left := budget - workspace.spent.learning_seconds) > 0:
            for elapsed in _for_seconds(min(left, _SAVE_SECONDS)):
                loss = distiller.learn(endless, (workspace.spent.learning_seconds + elapsed) / budget)
                self._show(workspace, elapsed, f"learning, loss {loss:.2f}")
            save()
            workspace.add_time(learning=min(left, _SAVE_SECONDS))
        return distiller

    def _show(self, workspace: Workspace, elapsed: float, activity: str) -> None:
        self.report(workspace.spent.writing_seconds + workspace.spent.learning_seconds + elapsed, activity)


def _for_seconds(seconds: float) -> Iterator[float]:
    started = time.monotonic()
    while (elapsed := time.monotonic() - started) < seconds:
        yield elapsed


def _taps_of(spec: DecoderSpec) -> tuple[int, ...]:
    """The final state is fitted to the next token. Those of the middle layers say more about later ones."""
    layers = len(spec.layers)
    return tuple(sorted({layers * 2 // 5, layers * 3 // 4}))


def _head_config(spec: DecoderSpec, model: str, draft_vocab_size: int, taps: tuple[int, ...]) -> HeadConfig:
    """With the model's own head counts, so that it splits over the same ranks."""
    width, attention = spec.hidden_size, spec.find(AttentionSpec)
    heads = attention.heads if attention else 1 << max(width // _LARGEST_HEAD_SIZE, 1).bit_length() - 1
    return HeadConfig(
        format="triton-npu-mtp",
        version=2 if taps else 1,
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
        taps=taps,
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
    """Commonest first. Among tokens that never came up, lower ids are commoner in most tokenizers."""
    counts = torch.cat([text.token_ids for text in texts]).bincount(minlength=config.vocab_size)
    return counts.argsort(descending=True, stable=True)[: config.draft_vocab_size]


@torch.no_grad()
def _vocabulary_tensors(config: HeadConfig, head: TrainableHead, vocabulary: Vocabulary) -> dict[str, Tensor]:
    """The tensors of a head's file that are no parameters."""
    draft_ids = vocabulary.draft_ids.sort().values.cpu()
    tensors = {
        "lm_head.weight": vocabulary.logit_head[draft_ids].cpu(),
        "d2t": draft_ids - torch.arange(len(draft_ids)),
    }
    if config.taps:
        slices = (each.split(_ROWS_AT_ONCE) for each in (vocabulary.embedding, vocabulary.token_states))
        rows = [head.embed(own, states.float()).half().cpu() for own, states in zip(*slices, strict=True)]
        tensors["embed_tokens.weight"] = torch.cat(rows)
    return tensors


def _start_head(config: HeadConfig, workspace: Workspace, texts: list[Text]) -> TrainableHead:
    torch.manual_seed(0)
    head = TrainableHead(config)
    if parameters := workspace.parameters():
        head.load_state_dict(parameters)
        return head
    sample = texts[:_MOST_HELD_OUT]
    # Its output then has the scale of the model's states, feature by feature.
    head.norm.weight.data = _root_mean_square(torch.cat([text.hidden for text in sample]))
    # A few features of the residual stream are far larger than the others.
    for index in range(len(config.taps)):
        scales = _root_mean_square(torch.cat([unpack_taps(text.tapped[:, index]) for text in sample]))
        head.tap_norms[index].weight.data = 1 / scales.clamp(min=_LEAST_FEATURE_SCALE)
    return head


def _root_mean_square(rows: Tensor) -> Tensor:
    return rows.float().square().mean(0).sqrt()
