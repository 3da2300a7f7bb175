"""`hf_overrides`, against a checkpoint whose config.json has the wanted values already."""

import shutil

import pytest

from npu_runtime import ConfigError, SamplingParams
from npu_runtime.checkpoint.architecture import Architecture
from tests.support.quantised import edit_json

THETA = 1e6
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 640}
OLDER_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 640}


def text_keys(keys):
    return keys.get("text_config", keys)


@pytest.fixture
def edited(tiny, tmp_path_factory):
    """A copy of a checkpoint with a RoPE base that is not the default, and these keys of its text model."""

    def edited(model, rope=None, **keys):
        def edit(stored):
            text_keys(stored)["rope_parameters"] |= {"rope_theta": THETA} | (rope or {})
            text_keys(stored).update(keys)

        folder = shutil.copytree(tiny(model), tmp_path_factory.mktemp("edited"), dirs_exist_ok=True)
        edit_json(folder / "config.json", edit)
        return folder

    return edited


@pytest.mark.parametrize("model", ["qwen3", "qwen3.5"])
@pytest.mark.parametrize(
    ("overrides", "rope", "keys"),
    [
        ({"rope_scaling": OLDER_YARN}, YARN, {}),
        ({"rope_parameters": YARN}, YARN, {}),
        ({"text_config": {"rope_parameters": YARN}}, YARN, {}),
        ({"rope_theta": 5e3}, {"rope_theta": 5e3}, {}),
        ({"rms_norm_eps": 0.5}, {}, {"rms_norm_eps": 0.5}),
        ({"text_config": {"max_position_embeddings": 99}}, {}, {"max_position_embeddings": 99}),
    ],
)
def test_an_override_equals_an_edit_of_the_file(edited, model, overrides, rope, keys, caplog):
    plain = edited(model)
    spec = Architecture(plain, overrides).spec
    assert spec == Architecture(edited(model, rope, **keys)).spec
    assert spec != Architecture(plain).spec
    assert "hf_overrides" not in caplog.text


@pytest.mark.parametrize("model", ["qwen3", "qwen3.5"])
def test_yarn_added_to_the_file_as_model_cards_say_keeps_the_base(edited, model):
    spec = Architecture(edited(model, rope_scaling=YARN)).spec
    assert spec == Architecture(edited(model, YARN)).spec
    assert (spec.rope["rope_theta"], spec.max_context) == (THETA, 2560)


def test_a_stored_scaling_can_be_changed_or_removed(edited):
    folder = edited("qwen3", YARN)
    assert Architecture(folder, {"rope_scaling": {"factor": 2.0}}).spec.max_context == 1280
    assert Architecture(folder, {"rope_scaling": None}).spec == Architecture(edited("qwen3")).spec


def test_the_engine_runs_with_the_overrides(edited, load):
    def answer(folder, **keys):
        params = SamplingParams(temperature=0, logprobs=0)
        return load(folder, enforce_eager=True, **keys).generate("the quick fox", params)

    folder = edited("qwen3", model_type="mine")
    overridden = answer(folder, hf_overrides={"model_type": "qwen3", "rope_scaling": YARN})
    assert overridden == answer(edited("qwen3", YARN))
    assert overridden != answer(edited("qwen3"))


def test_the_layer_count_and_the_dtype(tiny):
    architecture = Architecture(tiny("qwen3"), {"num_hidden_layers": 1, "torch_dtype": "float16"})
    assert (len(architecture.spec.layers), str(architecture.dtype)) == (1, "torch.float16")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"max_position_embedding": 9},
            "'max_position_embedding', which is no key.*'max_position_embeddings'",
        ),
        ({"text_config": {"rms_norm_epsilon": 1}}, "the nearest is 'rms_norm_eps'"),
        ({"rope_scaling": {"rope_type": "yarn", "facter": 2}}, "the nearest is 'factor'"),
        ({"rope_scaling": "yarn"}, "'rope_scaling' must be a JSON object"),
        ({"vocab_size": 0}, "with 'hf_overrides' is not valid: 'vocab_size' cannot be 0"),
    ],
)
def test_a_wrong_override_is_refused(tiny, overrides, message):
    with pytest.raises(ConfigError, match=message):
        Architecture(tiny("qwen3.5"), overrides)


def test_an_override_that_changes_nothing_is_named(tiny, caplog):
    Architecture(tiny(), {"use_cache": False, "rms_norm_eps": 0.5})
    assert caplog.messages == ["'use_cache' in 'hf_overrides' changes nothing in how this model runs"]
