"""lm-evaluation-harness scores the same through the gateway as with its own transformers backend."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.server.harness import Server
from tests.support import oracle
from tests.support.ranks import write_settings

PYTHON = Path(f"{sys.prefix}-lm-eval", "bin", "python")
pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not PYTHON.exists(), reason="`make test-full` installs lm-evaluation-harness"),
]

# So short that the story fills it, and the harness has to cut prompts to its `max_length`.
MAX_MODEL_LEN = 64
STORY = (
    "The keeper of the lighthouse woke before dawn and climbed the steps to trim a lamp. The sea was calm, "
    "and a crab 🦀 crossed the wet stones below. He wrote the weather in his book, made a pot of tea, and "
    "watched the fishing boats leave the harbour one by one. By noon the wind had turned, and the boats came "
    "home early with half a catch. In the café by the pier, nobody spoke of anything else."
)
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a small dog", "Berlin"], "label": 0},
    {"text": "Water freezes into", "choices": ["steam", "ice", "naïve 🦀"], "label": 1},
    {"text": "One, two, three,", "choices": ["nine", "blue whales", "four"], "label": 2},
    {"text": f"{STORY} The keeper lived in a", "choices": ["lighthouse", "desert"], "label": 0},
]
TASKS = {
    "choices": (
        QUESTIONS,
        {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
        "acc",
    ),
    "rolling": (
        [{"text": STORY}, {"text": "The sea is calm"}],
        {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
        "word_perplexity",
    ),
    "continuing": (
        QUESTIONS[:3],
        {
            "output_type": "generate_until",
            "doc_to_target": " {{choices[label]}}",
            "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8, "do_sample": False},
        },
        "exact_match",
    ),
}


def write_tasks(folder):
    for name, (documents, keys, metric) in TASKS.items():
        data = folder / f"{name}.jsonl"
        data.write_text("\n".join(map(json.dumps, documents)))
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}},
            "test_split": "test",
            "doc_to_text": "text",
            "metric_list": [{"metric": metric}],
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task | keys))


def evaluate(folder, backend, **arguments):
    """Returns each task's logged samples, in the order of its documents."""
    output = folder / backend
    flags = {
        "model": backend,
        "model_args": ",".join(f"{key}={value}" for key, value in arguments.items()),
        "tasks": ",".join(TASKS),
        "include_path": folder,
        "output_path": output,
        "batch_size": 4,
        "device": "cpu",
    }
    command = [
        PYTHON,
        "-m",
        "lm_eval",
        "--log_samples",
        *(f"--{key}={value}" for key, value in flags.items()),
    ]
    offline = {"HF_HOME": str(folder / "hub"), "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
    subprocess.run(command, env=os.environ | offline, cwd=folder, check=True, timeout=280)
    logs = {name: next(output.rglob(f"samples_{name}_*.jsonl")).read_text() for name in TASKS}
    return {
        name: sorted(map(json.loads, log.splitlines()), key=lambda sample: sample["doc_id"])
        for name, log in logs.items()
    }


def test_local_completions_scores_as_the_hf_backend_does(smollm, tmp_path):
    write_tasks(tmp_path)
    keys = {"platform": "cpu", "dtype": "float32", "max_model_len": MAX_MODEL_LEN, "max_num_seqs": 4}
    settings = write_settings(tmp_path / "model.json", model=smollm, **keys)
    with Server(settings, openai=True) as server:
        url = f"http://{server.wait_until_ready().address('openai')}/v1/completions"
        ours = evaluate(
            tmp_path,
            "local-completions",
            model="llm",
            base_url=url,
            tokenizer=smollm,
            max_length=MAX_MODEL_LEN,
        )
    # This backend's length counts neither the last scored token nor the one that an API generates.
    theirs = evaluate(tmp_path, "hf", pretrained=smollm, dtype="float32", max_length=MAX_MODEL_LEN - 2)

    encode = AutoTokenizer.from_pretrained(smollm).encode
    assert len(encode(STORY)) > MAX_MODEL_LEN
    # A logprob is the difference of two logits.
    per_token = 2 * oracle.TOLERANCES["float32"] * oracle.logits(smollm, "float32", encode(STORY)).abs().max()
    assert [len(samples) for samples in ours.values()] == [4, 2, 3]
    for own, other in zip(ours["choices"], theirs["choices"], strict=True):
        assert own["acc"] == other["acc"]
        answers = zip(own["doc"]["choices"], own["filtered_resps"], other["filtered_resps"], strict=True)
        for choice, (logprob, is_greedy), (expected, expected_is_greedy) in answers:
            assert abs(float(logprob) - float(expected)) <= per_token * len(encode(f" {choice}"))
            assert is_greedy == expected_is_greedy
    for own, other in zip(ours["rolling"], theirs["rolling"], strict=True):
        error = abs(float(own["filtered_resps"][0]) - float(other["filtered_resps"][0]))
        assert error <= per_token * len(encode(own["doc"]["text"]))
    for own, other in zip(ours["continuing"], theirs["continuing"], strict=True):
        assert own["filtered_resps"] == other["filtered_resps"]
