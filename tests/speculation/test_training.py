"""`triton-npu train-mtp`, on a random model."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from npu_runtime import ConfigError, EngineConfig, SamplingParams
from npu_runtime.speculation.head_format import HeadConfig
from npu_runtime.training.head import TrainableHead
from npu_runtime.training.material import Material, read_material
from npu_runtime.training.recorder import Text, unpack_taps
from npu_runtime.training.train import Training
from npu_runtime.training.workspace import Workspace
from tests.server.harness import Server, text_of, write_repository
from tests.speculation.test_drafts import logged_drafts
from tests.support import heads, oracle, sliding, timing

FOX = read_material([], ["the fox"])
COMMAND_BY_STEPS = """
import sys, pytest
from npu_runtime.cli.main import main
from tests.support import timing
timing.train_by_steps(pytest.MonkeyPatch())
sys.exit(main())
"""


class Trained(heads.Head):
    def __init__(self, target, folder):
        super().__init__()
        tensors = load_file(folder / "model.safetensors")
        self.target, self.lm_head, self.d2t = (
            [oracle.load_model(target)],
            tensors.pop("lm_head.weight"),
            tensors.pop("d2t"),
        )
        self.config = HeadConfig.read(folder)
        self.module = TrainableHead(self.config)
        self.module.load_state_dict(load_file(folder / "training" / "parameters.safetensors"))
        self.token_states = Workspace(folder, str(target)).token_states().float()

    def condition(self, outputs):
        tapped = torch.stack([outputs.hidden_states[tap] for tap in self.config.taps], dim=2)
        return self.module.initial_hidden(outputs.hidden_states[-1], tapped)

    def forward(self, token_ids, hidden):
        embeddings = self.target[0].model.embed_tokens(token_ids)
        embeddings = self.module.embed(embeddings, self.token_states[token_ids]).half().float()
        states, _ = self.module(embeddings, hidden, torch.arange(hidden.shape[1]))
        return states @ self.lm_head.T, states


@pytest.fixture(autouse=True)
def _by_steps(monkeypatch):
    timing.train_by_steps(monkeypatch)


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "my head"
    log = folder.with_name("log.jsonl")
    log.write_text('{"prompt": "the fox"}\n{"text": "the lazy dog"}\n')
    arguments = ["train-mtp", tiny(), folder, "--minutes=0.1", "--draft-vocab-size=200", "--texts", log]
    command = [sys.executable, "-c", COMMAND_BY_STEPS, *arguments]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert '"speculative_config"' in output
    return folder


def test_the_engine_computes_what_was_trained(tiny, load, monkeypatch, trained):
    head = Trained(tiny(), trained)
    draft_ids = torch.arange(200) + head.d2t
    torch.testing.assert_close(head.lm_head, head.target[0].lm_head.weight[draft_ids])
    for token_ids, drafted, logits in logged_drafts(
        load, monkeypatch, tiny(), {"method": "mtp", "model": trained}
    ):
        torch.testing.assert_close(logits, head.draft_logits(token_ids, drafted), atol=1e-3, rtol=0)


def test_the_later_passes_in_training_are_those_that_draft(trained):
    torch.manual_seed(0)
    config = HeadConfig.read(trained)
    head = TrainableHead(config)
    embeddings, hidden, own = torch.randn(3, 1, 12, config.hidden_size)
    _, context = head(embeddings, hidden, torch.arange(12))
    starts = torch.tensor([2, 3, 8])
    for later in range(2):
        places = starts + later
        states, context = head(embeddings[:, places], own[:, places], places, context)
        for index, (start, at) in enumerate(zip(starts, places, strict=True)):
            inputs = torch.cat([hidden[:, :start], own[:, start : at + 1]], dim=1)
            expected, _ = head(embeddings[:, : at + 1], inputs, torch.arange(at + 1))
            torch.testing.assert_close(states[:, index], expected[:, -1])


@pytest.mark.parametrize("version", [1, 2])
def test_a_head_of_each_format_version_opens(load, tmp_path, version):
    """Spelt out as docs/speculation.md has it, so that no change of the trainer can carry this test along."""
    sizes = {
        "vocab_size": 331,
        "draft_vocab_size": 9,
        "hidden_size": 72,
        "inner_size": 5,
        "heads": 2,
        "kv_heads": 1,
    }
    config = {"format": "triton-npu-mtp", "version": version, "trained_for": "m", "head_size": 4, **sizes}
    config |= {"taps": [1]} if version > 1 else {}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 1e4, "epsilon": 1e-6}))
    norms = [
        "embedding_norm",
        "hidden_norm",
        "norm",
        "layer.input_layernorm",
        "layer.post_attention_layernorm",
    ]
    attention = {"q": (8, 72), "k": (4, 72), "v": (4, 72), "o": (72, 8)}
    shapes = {
        **dict.fromkeys(norms, (72,)),
        **{f"layer.self_attn.{name}_proj": shape for name, shape in attention.items()},
        **dict.fromkeys(("layer.mlp.gate_proj", "layer.mlp.up_proj"), (5, 72)),
        "layer.mlp.down_proj": (72, 5),
        "fc": (72, 144),
        "lm_head": (9, 72),
    }
    if version > 1:
        shapes |= {"embed_tokens": (331, 72), "tap_norms.0": (72,), "tap_fc": (72, 72)}
    tensors = {f"{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    save_file(tensors | {"d2t": torch.arange(9)}, tmp_path / "model.safetensors")
    llm = load(speculative_config={"method": "mtp", "model": tmp_path, "adaptive_depth": False})
    llm.generate("the", SamplingParams(max_tokens=3, ignore_eos=True))
    assert llm.stats.drafted_tokens > 0


def test_the_recorded_states_are_the_models(tiny, trained):
    model = oracle.load_model(tiny())
    texts = Workspace(trained, str(tiny())).texts()
    for text in (texts[0], texts[len(texts) // 2], texts[-1]):
        outputs = model.model(text.token_ids[None].long(), output_hidden_states=True)
        torch.testing.assert_close(text.hidden.float(), outputs.last_hidden_state[0], atol=1e-2, rtol=0)
        tapped = torch.stack([outputs.hidden_states[tap][0] for tap in HeadConfig.read(trained).taps], dim=1)
        normed = torch.nn.functional.rms_norm(tapped, tapped.shape[-1:])
        torch.testing.assert_close(unpack_taps(text.tapped), normed, atol=1e-2, rtol=1 / 16)
    line_break = AutoTokenizer.from_pretrained(tiny()).encode("\n")[-1]
    expected = model.model(torch.tensor([[line_break, 77]])).last_hidden_state[0, 1]
    states = Workspace(trained, str(tiny())).token_states()
    torch.testing.assert_close(states[77].float(), expected, atol=1e-2, rtol=0)


def test_an_interrupted_run_resumes(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("npu_runtime.training.train._SAVE_SECONDS", 0.5)
    config, spent = EngineConfig(model=tiny("qwen3.5-moe"), max_num_seqs=4, max_model_len=64), []

    def interrupt(seconds, activity):
        if seconds > 3.6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Training(config, tmp_path, 5, 100, FOX, interrupt).run()
    before = Workspace(tmp_path, config.model).text_bytes()
    Training(config, tmp_path, 5, 100, Material(), lambda seconds, activity: spent.append(seconds)).run()
    assert 3.5 <= spent[0] < spent[-1] <= 5
    assert Workspace(tmp_path, config.model).text_bytes() == before


def test_a_longer_run_reads_the_tokens_that_a_short_one_did_not_reach(trained, tiny, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "head")
    workspace = Workspace(folder, str(tiny()))
    states = workspace.token_states().clone()
    states[:-2] = 1
    states[-2:] = 0
    workspace.save_token_states(states)
    workspace.add_time(writing=-workspace.spent.writing_seconds)
    Training(EngineConfig(model=tiny(), max_num_seqs=4), folder, 0.5, 100, FOX, lambda *_: None).run()
    states = workspace.token_states()
    assert states.any(1).all()
    assert (states[:-2] == 1).all()


def test_a_run_for_a_head_of_version_1_resumes_as_such(tiny, load, tmp_path):
    work = tmp_path / "training"
    work.mkdir()
    (work / "progress.json").write_text(json.dumps({"model": str(tiny().resolve()), "writing_seconds": 9}))
    torch.manual_seed(0)
    shard = {"token_ids": torch.arange(60).int(), "hidden": torch.randn(60, 72).half()}
    save_file(shard | {"lengths": torch.tensor([20, 20, 20])}, work / "texts-00000.safetensors")
    config = EngineConfig(model=tiny(), max_num_seqs=16)
    assert Training(config, tmp_path, 0.5, 100, Material(), lambda seconds, activity: None).run().tokens == 40
    # With more time, the model writes new texts, which share pages with the old ones.
    progress = {"model": str(tiny().resolve()), "writing_seconds": 0.3}
    (work / "progress.json").write_text(json.dumps(progress))
    assert Training(config, tmp_path, 1, 100, Material(), lambda seconds, activity: None).run().tokens > 40
    assert "taps" not in json.loads((tmp_path / "config.json").read_text())
    assert load(speculative_config={"method": "auto", "model": tmp_path})._engine.runner.head.taps == ()


def test_logs_and_documents_are_read_as_users_save_them(tmp_path):
    chat = [
        {"role": "System", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "a\u2028b"}, {"type": "image_url"}]},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "assistant", "content": "Yes."},
    ]
    lines = [
        json.dumps(each, ensure_ascii=False) for each in ({"messages": chat}, {"prompt": "c"}, {"text": "d"})
    ]
    (tmp_path / "log.JSONL").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    (tmp_path / "book.txt").write_bytes(b"one\r\n\r\ntwo\r\n \r\n" + b"x" * 2000)
    material = read_material([tmp_path / "log.JSONL", tmp_path / "book.txt"], ["e"])
    turns = [[(each["role"], each["content"]) for each in messages] for messages in material.conversations]
    assert turns == [[("user", "e")], [("system", "Be brief."), ("user", "a\u2028b")], [("user", "c")]]
    assert material.passages == ["d", "one\n\ntwo", "x" * 1500, "x" * 500]


def test_joined_logs_with_empty_entries_are_read(tmp_path):
    parts = [{"type": "image_url", "text": None}, {"type": "text", "text": "a"}]
    entries = [{"prompt": ""}, {"messages": [{"role": "user", "content": parts}]}]
    log = tmp_path / "log.jsonl"
    log.write_bytes(b"".join(f"{json.dumps(each)}\n".encode("utf-8-sig") for each in entries))
    assert read_material([log], []) == Material([[{"role": "user", "content": "a"}]])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "holds no text"),
        (b'{"prompt": ""}\n{"text": " "}', "holds no text"),
        (b"\xff", "as UTF-8 text"),
        ('{"prompt": "a"}'.encode("utf-16-le"), "NUL bytes, as UTF-16"),
        (b'[\r\n  {"prompt": "a"}\r\n]', "one whole object on each line"),
        (b'{\n  "prompt": "a"\n}', "one whole object on each line"),
        (b'{"text": "a"}\n{"text": ', "line 2 of .* is not valid JSON"),
        (b'{"question": "a"}', "needs 'messages' as a list"),
        (b'{"messages": ["a"]}', "must be an object"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "no text with the role 'user'"),
        (b'{"prompt": "\\ud800"}', "line 1 of .* not valid UTF-8"),
    ],
)
def test_a_fault_in_a_log_is_named(tmp_path, content, cause):
    (tmp_path / "log.jsonl").write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        read_material([tmp_path / "log.jsonl"], [])


@pytest.mark.full
def test_a_model_with_a_sliding_window_writes_texts_within_it(tmp_path):
    config = EngineConfig(model=sliding.write(tmp_path / "model", "all-sliding"), max_model_len=200)
    Training(config, tmp_path / "head", 4, 100, FOX, lambda seconds, activity: None).run()
    texts = Workspace(tmp_path / "head", config.model).texts()
    assert max(len(text.token_ids) for text in texts) <= sliding.WINDOW


def test_a_damaged_file_of_texts_is_named_and_can_be_deleted(tmp_path):
    workspace = Workspace(tmp_path, "m")
    for length in (2, 3):
        workspace.add_texts([Text(torch.zeros(length), torch.zeros(length, 1), torch.zeros(length, 0, 1))])
    first = tmp_path / "training" / "texts-00000.safetensors"
    first.write_bytes(b"")
    with pytest.raises(ConfigError, match=f"{first.name} is damaged, so delete it"):
        workspace.texts()
    first.unlink()
    workspace.add_texts([Text(torch.zeros(4), torch.zeros(4, 1), torch.zeros(4, 0, 1))])
    assert [len(text.token_ids) for text in workspace.texts()] == [3, 4]


def test_a_run_resumes_only_with_the_same_revision_and_overrides(tiny, tmp_path):
    same = ("org/model", "v1", {"rope_theta": 5.0})
    Workspace(tmp_path / "hub", *same).add_time(writing=3)
    assert Workspace(tmp_path / "hub", *same).spent.writing_seconds == 3
    with pytest.raises(ConfigError, match="another 'revision', which was 'v1'"):
        Workspace(tmp_path / "hub", "org/model", "v2", {"rope_theta": 5.0})

    # Earlier releases wrote neither key.
    (tmp_path / "old/training").mkdir(parents=True)
    (tmp_path / "old/training/progress.json").write_text(json.dumps({"model": str(tiny().resolve())}))
    config = EngineConfig(model=tiny(), revision="idle", hf_overrides={"rms_norm_eps": 0.1})
    with pytest.raises(ConfigError, match="another 'hf_overrides'"):
        Training(config, tmp_path / "old", 1, 100, Material(), lambda seconds, activity: None).run()


def test_other_folders_and_later_formats_are_refused(tiny, load, trained, tmp_path):
    with pytest.raises(ConfigError, match="neither empty nor a training run"):
        Workspace(tiny(), "m")
    with pytest.raises(ConfigError, match="holds a run for the model"):
        Workspace(trained, "another")
    (tmp_path / "config.json").write_text(json.dumps({"format": "triton-npu-mtp", "version": 3}))
    (tmp_path / "model.safetensors").symlink_to(trained / "model.safetensors")
    with pytest.raises(ConfigError, match="format version 3; upgrade"):
        load(speculative_config={"method": "mtp", "model": tmp_path})


@pytest.mark.full
def test_through_triton_with_two_ranks_and_metrics(tiny, load, trained, tmp_path):
    params = {"temperature": 0, "max_tokens": 200, "ignore_eos": True}
    speculation = {
        "method": "MTP",
        "model": trained,
        "num_speculative_tokens": "2",
        "adaptive_depth": "false",
    }
    settings = {
        "model": tiny(),
        "max_num_seqs": 2,
        "tensor_parallel_size": 2,
        "speculative_config": speculation,
    }
    (expected,) = load().generate("the lazy dog", SamplingParams(**params))
    repository = write_repository(tmp_path, llm=settings)
    with Server("--model-repository", repository).wait_until_ready() as server, server.grpc() as stream:
        assert text_of(stream.ask("the lazy dog", stream=True, sampling_parameters=params)) == expected.text
        steps, accepted = server.settled_steps(), server.counter("accepted_tokens")
        assert server.counter("drafted_tokens") == 2 * (steps - 1)
        assert server.counter("accepted_by_position") == accepted
        assert 200 <= steps + accepted <= 202
