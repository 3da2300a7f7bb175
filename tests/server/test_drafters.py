"""Block heads and a draft model in the real Triton."""

import json

import pytest

from npu_runtime import SamplingParams
from tests.emulator.scenarios import FIXED_DEPTH
from tests.server.harness import Server, wait_for, write_repository
from tests.support.block_heads import METHODS, write_drafter

pytestmark = pytest.mark.full


def test_each_drafts_and_changes_no_answer(tiny, load, tmp_path):
    models = {}
    for method in METHODS:
        _, settings = write_drafter(tiny(), tmp_path / method, method)
        drafts = {"method": "auto", "model": str(settings["model"])} | FIXED_DEPTH
        models[method] = {"model": tiny(), "platform": "cpu", "max_num_seqs": 2, "speculative_config": drafts}
    (expected,) = load().generate([[5, 6, 7]], SamplingParams(temperature=0, max_tokens=12))
    repository = write_repository(tmp_path / "models", **models)
    with Server("--model-repository", repository, openai=True).wait_until_ready() as server:
        for method in METHODS:
            request = {"model": method, "prompt": [5, 6, 7], "temperature": 0, "max_tokens": 12}
            _, body = server.ask_gateway("/v1/completions", request)
            assert json.loads(body)["choices"][0]["text"] == expected.text
            wait_for(lambda method=method: server.metric("npu:drafted_tokens_total", method) > 0)
