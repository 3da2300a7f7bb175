"""Each key and tensor of an adapter is applied or refused by name, and so are the settings that list it."""

import json
import math
import shutil
import subprocess
from contextlib import suppress

import pytest
import torch
from safetensors.torch import save_file

from npu_runtime import LLM, ConfigError, EngineConfig, UnsupportedRequestError
from npu_runtime.checkpoint.adapter_files import AdapterFiles
from npu_runtime.cli.main import parse_command_line
from npu_runtime.config import config_for, read_config
from tests.support import adapters
from tests.support.adapters import greedy
from tests.support.mirror import MODEL, Mirror, point_client_at
from tests.support.quantised import edit_json

UP = "base_model.model.model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def ask(load_adapted, served):
    llm = load_adapted(lora_folder=served, dtype="float16", enforce_eager=True)
    return lambda name: llm.generate([[5, 6]], greedy(name))[0].logprobs


@pytest.fixture
def copy(adapters_of, served, tmp_path):
    return shutil.copytree(adapters_of()["whole"], served / tmp_path.name)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"peft_type": "IA3"}, "'peft_type' is 'IA3'"),
        ({"use_dora": "True"}, "'use_dora'"),
        ({"bias": "lora_only"}, "'bias'"),
        ({"lora_bias": True}, "'lora_bias'"),
        ({"modules_to_save": ["lm_head"]}, "'modules_to_save'"),
        ({"alora_invocation_tokens": [5]}, "'alora_invocation_tokens'"),
        ({"init_lora_weights": "pissa_niter_4"}, "'init_lora_weights'.*base model"),
        ({"of_a_later_release": 1}, "'of_a_later_release'"),
        ({"r": 4}, r"lora_A.weight' has the shape \[8, \d+\].*need \[4, "),
        ({"r": 0}, "'r' cannot be 0"),
        ({"lora_alpha": 1e39}, "not finite in float16"),
        ({"rank_pattern": {"(": 8}}, "the pattern"),
        ({"target_modules": "(?a)(?u).*"}, "the pattern"),
        ({"target_modules": ["q_proj"]}, "leaves that module out"),
        ({"exclude_modules": ["up_proj"]}, "up_proj.*leaves that module out"),
        ({"target_modules": None, "exclude_modules": r".*\.1\..*"}, r"layers\.1\..*leaves that module out"),
    ],
    ids=str,
)
def test_a_key_that_cannot_be_applied_is_refused(ask, copy, keys, message):
    edit_json(copy / "adapter_config.json", lambda stored: stored.update(keys))
    with pytest.raises(UnsupportedRequestError, match=message):
        ask(copy.name)


def test_the_layers_to_transform_count(ask, adapters_of, served):
    copy = shutil.copytree(adapters_of()["subset"], served / "other layer")
    edit_json(copy / "adapter_config.json", lambda stored: stored.update(layers_to_transform=0))
    with pytest.raises(UnsupportedRequestError, match="leaves that module out"):
        ask(copy.name)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(f"{UP}.lora_B.weight"), "up_proj.lora_A.weight' lacks the other"),
        (lambda tensors: tensors[f"{UP}.lora_A.weight"][0].fill_(math.nan), "up_proj are not finite"),
        (lambda tensors: tensors[f"{UP}.lora_B.weight"][0].fill_(4e4), "up_proj are not finite in float16"),
        (lambda tensors: tensors.update({f"{UP}.lora_B.bias": torch.ones(101)}), "lora_B.bias' cannot be"),
        (lambda tensors: tensors.update({f"{UP}.lora_B.weight": torch.ones(100, 8)}), "another base model"),
        (lambda tensors: tensors.update({f"{UP}.lora_B.weight": torch.ones(101, 8).char()}), "torch.int8"),
        (lambda tensors: tensors.clear(), "has no tensors"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_refused(ask, copy, edit, message):
    adapters.edit_tensors(copy, edit)
    with pytest.raises(UnsupportedRequestError, match=message):
        ask(copy.name)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.* cannot be applied.* q_proj, k_proj"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.* cannot be applied"),
        ({"use_dora": True}, "DoRA"),
        ({"r": 17}, "a rank of 17, but 'max_lora_rank' is 16"),
    ],
    ids=str,
)
def test_other_adapters_of_peft_are_refused(ask, tiny, served, tmp_path, keys, message):
    adapters.write(tiny(), served / tmp_path.name, **keys)
    with pytest.raises(UnsupportedRequestError, match=message):
        ask(tmp_path.name)


def test_a_pickle_is_not_loaded(ask, copy):
    (copy / "adapter_model.safetensors").rename(copy / "adapter_model.bin")
    with pytest.raises(UnsupportedRequestError, match=r"cannot read adapter_model\.safetensors.*is a pickle"):
        ask(copy.name)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "header is not valid"),
        (lambda data: data[:100], "header is incomplete"),
        (lambda data: data[:-1], "lacks the values of"),
        (lambda data: data.replace(b'"shape"', b'"shope"'), "header is not valid"),
        (lambda data: data.replace(b'"F32"', b'"F16"'), "lacks the values of"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_refused(ask, copy, damage, message):
    path = copy / "adapter_model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UnsupportedRequestError, match=message):
        ask(copy.name)


@pytest.mark.full
def test_overwriting_an_adapter_while_it_is_opened_does_not_end_the_process(tmp_path):
    shapes = {f"layers.{index}.mlp.up_proj": (8, 8) for index in range(250)}
    names = [f"model.{module}.lora_{matrix}.weight" for module in shapes for matrix in "AB"]
    save_file({name: torch.ones(8, 8) for name in names}, tmp_path / "new")
    (tmp_path / "adapter_config.json").write_text("{}")
    overwrite = "for turn in $(seq 600); do cp new adapter_model.safetensors; done"
    with subprocess.Popen(["sh", "-c", overwrite], cwd=tmp_path) as writer:
        while writer.poll() is None:
            with suppress(ConfigError):
                AdapterFiles(tmp_path, shapes, 8)
    assert AdapterFiles(tmp_path, shapes, 8).rank == 8


@pytest.mark.parametrize("targets", [adapters.PROJECTIONS, "All-Linear"], ids=["pattern", "all"])
def test_the_targets_may_be_one_text(ask, copy, targets):
    edit_json(copy / "adapter_config.json", lambda stored: stored.update(target_modules=targets))
    assert ask(copy.name) == ask("whole")


def test_a_config_as_people_save_it_gives_the_same_result(ask, copy):
    path = copy / "adapter_config.json"
    edits = {
        "r": "8",
        "use_rslora": "false",
        "use_dora": "False",
        "peft_type": "lora",
        "of_a_later_release": None,
    }
    text = json.dumps(json.loads(path.read_text()) | edits, indent=1)
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    adapters.edit_tensors(
        copy, lambda tensors: tensors.update({name: each.double() for name, each in tensors.items()})
    )
    assert ask(copy.name) == ask("whole")


def test_an_adapter_given_as_the_model_says_what_to_do(tiny, adapters_of):
    with pytest.raises(
        ConfigError, match=f"is a LoRA adapter.*{tiny('llama').name}' as the model.*--lora-modules"
    ):
        LLM(adapters_of()["whole"], platform="cpu")


def test_an_adapter_on_the_hub_is_downloaded_but_is_no_model(
    tiny, adapters_of, tmp_path, monkeypatch, capsys
):
    def generate(model, *flags):
        usual = ["--platform=cpu", "--enforce-eager", "--max-tokens=8", "--num-gpu-blocks-override=64"]
        arguments = parse_command_line(["generate", str(model), "the fox", *usual, *flags])
        arguments.run(arguments)
        return capsys.readouterr().out

    listed = ["--enable-lora", "--lora-modules", f"far={MODEL}", f"near={adapters_of()['whole']}"]
    with Mirror() as mirror:
        point_client_at(mirror.server_port, tmp_path, monkeypatch)
        mirror.has_api = True
        mirror.publish(adapters_of()["whole"])
        far, near = (generate(tiny(), f"--lora-name={name}", *listed) for name in ("far", "near"))
        assert far == near != generate(tiny())
        with pytest.raises(ConfigError, match="is a LoRA adapter"):
            generate(MODEL)


def test_multi_lora_json_lists_folders_beside_it(tmp_path):
    (tmp_path / "near").mkdir()
    (tmp_path / "multi_lora.json").write_text(json.dumps({"name": "near", "path": "/far"}), "utf-8-sig")
    keys = {"model": "a/b", "enable_lora": "True", "max_lora_rank": 32, "max_cpu_loras": 9}
    (tmp_path / "model.json").write_text(json.dumps(keys))
    config = read_config(tmp_path / "model.json")
    assert config.lora_modules == {"name": str(tmp_path / "near"), "path": "/far"}
    assert (config.lora_slots, config.max_lora_rank) == (2, 32)
    assert EngineConfig.model_validate(config.model_dump(exclude_defaults=True)) == config
    assert read_config(tmp_path / "model.json", {"enable_lora": False}).lora_modules is None
    (tmp_path / "multi_lora.json").write_text('{"a": 5}')
    with pytest.raises(ConfigError, match=r"multi_lora\.json: the adapter 'a' needs a folder"):
        read_config(tmp_path / "model.json")


def test_the_sizes_mean_nothing_while_lora_is_off():
    assert config_for("a/b", {"max_loras": 0, "lora_dtype": "x", "lora_modules": []}).lora_slots == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"enable_lora": True}, "needs a multi_lora.json"),
        ({"enable_lora": True, "lora_folder": "/no/such/folder"}, "'lora_folder'.*no folder"),
        ({"enable_lora": True, "lora_modules": ["a=/b", "a=/c"]}, "two adapters named 'a'"),
        ({"enable_lora": True, "lora_modules": ["/b"]}, "NAME=FOLDER"),
        ({"enable_lora": True, "lora_modules": ["a=/b"], "served_model_name": "a"}, "names both"),
        ({"enable_lora": True, "lora_modules": {}, "lora_dtype": "half"}, "the model's type, float32"),
        ({"enable_lora": True, "lora_modules": {}, "runner": "pooling"}, "a model that generates"),
        ({"lora_modules": {"a": "/b"}}, "'lora_modules' needs 'enable_lora'"),
    ],
    ids=str,
)
def test_wrong_settings_are_refused(load, keys, message):
    with pytest.raises(ConfigError, match=message):
        load(**keys)


def test_plan_counts_the_slots_and_checks_each_adapter(tiny, adapters_of, copy, capsys):
    edit_json(copy / "adapter_config.json", lambda stored: stored.update(use_dora=True))
    listed = [f"good={adapters_of()['patterns']}", json.dumps({"name": "bad", "path": str(copy)})]
    flags = [
        "--platform=cuda",
        "--device-memory=40",
        "--dtype=half",
        "--enable-lora",
        "--max-loras=64",
        "--lora-modules",
        *listed,
    ]
    arguments = parse_command_line(["plan", str(tiny()), *flags])
    arguments.run(arguments)
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    # By the modules, inputs and outputs of each projection in the two layers.
    elements = 2 * 16 * (3 * (72 + 120) + (72 + 72) + 2 * (72 + 202) + (101 + 72))
    assert (
        f"adapter slots 64 of rank 16, which take {64 * elements * 2 / 2**20:.1f} MiB of those weights"
        in lines
    )
    assert "adapter good rank 13" in lines
    assert any(
        line.startswith("adapter bad cannot be used: adapter_config.json: 'use_dora'") for line in lines
    )
