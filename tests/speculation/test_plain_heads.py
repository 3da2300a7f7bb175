"""The built-in heads of GLM-4.5 and Qwen3-Next, against forward passes that share no code with them."""

import pytest

from tests.emulator.scenarios import FIXED_DEPTH
from tests.speculation.test_drafts import logged_drafts
from tests.speculation.test_lossless import CROWDED, workload
from tests.support import checkpoints, oracle, routers
from tests.support.plain_heads import PLAIN_HEADS

MTP = {"method": "mtp"}


@pytest.fixture(scope="module", params=PLAIN_HEADS)
def with_head(request, tmp_path_factory):
    source = checkpoints.write(tmp_path_factory.mktemp("source"), request.param, routers.make_random)
    folder = tmp_path_factory.mktemp("mtp") / "model"
    return folder, PLAIN_HEADS[request.param](source, folder)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("reference", marks=pytest.mark.full)])
def test_draft_logits(with_head, load, monkeypatch, platform):
    folder, head = with_head
    entries = logged_drafts(load, monkeypatch, folder, MTP, platform=platform)
    assert len(entries) > 12
    for token_ids, drafted, logits in entries[::4]:
        expected = head.draft_logits(token_ids, drafted)
        assert (logits - expected).abs().max() <= oracle.TOLERANCES["float32"] * expected.abs().max()


@pytest.mark.full
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_drafts_change_no_bit(with_head, load, quantization):
    folder, _ = with_head
    keys = CROWDED | {"dtype": "bfloat16", "quantization": quantization}
    llm = load(folder, speculative_config=MTP | FIXED_DEPTH, **keys)
    results = (each.generate(*workload()) for each in (llm, load(folder, **keys)))
    drafted, plain = ([(each.token_ids, each.logprobs) for each in result] for result in results)
    assert drafted == plain
    assert llm.stats.drafted_tokens > 0
