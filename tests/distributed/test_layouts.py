"""Every way to spread a model over real processes gives the result of one process."""

from contextlib import closing
from functools import partial

import pytest

from npu_runtime import SamplingParams
from tests.emulator.scenarios import FIXED_DEPTH
from tests.support import checkpoints, drafts, heads, oracle, prompt_logprobs, routers
from tests.support.block_heads import write_drafter
from tests.support.draft_logits import check_head
from tests.support.mxfp4 import mxfp4
from tests.support.plain_heads import PLAIN_HEADS
from tests.support.ranks import FOR_FOUR, layout, record_strategies, workers_under, workload

GATHER, BOTH = {"all-gather"}, {"all-gather", "all-to-all"}
SMALL = {
    "max_num_seqs": 4,
    "max_num_batched_tokens": 50,
    "max_model_len": 160,
    "compilation_config": {"cudagraph_capture_sizes": [1, 4]},
}
SAMPLED = SamplingParams(
    seed=3, top_p=0.9, repetition_penalty=1.3, min_tokens=3, stop_token_ids=[5], max_tokens=12
)
GUIDED = SamplingParams(
    seed=10**4300 - 1, n=2, logit_bias={20: 2}, structured_outputs={"regex": "[0-9]{4}-[a-z]{5}"}
)


def case(variant, platform, strategies, *, full=False, skewed=False, **sizes):
    name = "-".join(
        [variant, platform, *(f"{key}{value:d}" for key, value in sizes.items()), *["skewed"] * skewed]
    )
    return pytest.param(
        variant, platform, layout(**sizes), skewed, strategies, id=name, marks=[pytest.mark.full] * full
    )


CASES = [
    case("qwen3.5-moe", "cpu", GATHER, tp=2),
    case("deepseek-v3", "reference", BOTH, tp=2, dp=2, ep=True, full=True),
    case("qwen3.5-moe", "cpu", GATHER, tp=2, ep=True, full=True),
    case("granite-moe", "cpu", BOTH, dp=2, ep=True, skewed=True),
    case("llama-biased", "cpu", set(), tp=2, dp=2, full=True),
    case("qwen2", "reference", set(), tp=4, full=True),
    case("qwen3.5", "cpu", set(), tp=4, full=True),
    case("llama", "cpu", set(), dp=2, full=True),
    case("granite-moe", "cpu", BOTH, tp=2, ep=True, full=True),
    case("granite-moe", "cpu", BOTH, tp=4, ep=True, skewed=True, full=True),
    case("granite-moe", "reference", GATHER, dp=2, full=True),
    case("granite-moe", "cpu", BOTH, tp=2, dp=2, ep=True, skewed=True, full=True),
    case("qwen3-moe", "cpu", GATHER, tp=2, dp=2, full=True),
    case("qwen3-moe", "cpu", GATHER, dp=2, ep=True, skewed=True, full=True),
    case("qwen3-moe", "cpu", GATHER, dp=4, full=True),
    case("qwen3.5-moe", "cpu", BOTH, dp=4, ep=True, full=True),
    case("deepseek-v3", "cpu", GATHER, tp=4, full=True),
    case("deepseek-v3-plain", "cpu", BOTH, tp=4, ep=True, full=True),
]


@pytest.mark.parametrize(("variant", "platform", "sizes", "skewed", "strategies"), CASES)
def test_ranks_give_the_result_of_one_process(
    load, tmp_path, monkeypatch, variant, platform, sizes, skewed, strategies
):
    counts = {"num_attention_heads": 8, "num_key_value_heads": 8} if "deepseek" in variant else FOR_FOUR
    folder = checkpoints.write(
        tmp_path, variant, routers.make_skewed if skewed else routers.make_random, **counts
    )
    prompts, params = workload()
    # So few blocks that requests are preempted, and come back to other seats. Or else a profile run.
    keys = {"platform": platform, "num_gpu_blocks_override": None if skewed else 10, **SMALL}
    alone = load(folder, **keys)
    expected, expected_samples = alone.generate(prompts, params), alone.generate(prompts, SAMPLED)

    seen = record_strategies(monkeypatch)
    with closing(load(folder, **keys, **sizes)) as llm:
        completions, samples = llm.generate(prompts, params), llm.generate(prompts, SAMPLED)
        # With one request, every other replica is idle throughout.
        (single,) = llm.generate(prompts[:1], params[0])
        assert llm.stats.replayed_steps > 0
        prompt_logprobs.check_crowded_batch(llm, folder)
        assert llm.generate(prompts[:2], GUIDED) == alone.generate(prompts[:2], GUIDED)
    assert seen == strategies
    assert samples == expected_samples
    for prompt, ours, theirs in zip(
        prompts[:1] + prompts, [single, *completions], expected[:1] + expected, strict=True
    ):
        assert ours.token_ids == theirs.token_ids
        oracle.check_greedy_completion(folder, "float32", oracle.TOLERANCES["float32"], prompt, ours)
    assert not workers_under()


@pytest.mark.parametrize(
    ("variant", "method", "sizes"),
    [
        ("qwen3.5-moe", "suffix", layout(dp=2, ep=True)),
        pytest.param("deepseek-v3", "mtp", layout(tp=2, dp=2, ep=True), marks=pytest.mark.full),
        pytest.param("qwen3.5-moe", "mtp", layout(tp=2), marks=pytest.mark.full),
        pytest.param("deepseek-v3", "eagle3", layout(tp=2), marks=pytest.mark.full),
    ],
)
def test_ranks_speculate_as_one_process_does(tiny, load, tmp_path, variant, method, sizes):
    folder, settings = tiny(variant), {"method": method}
    if method != "suffix":
        folder = tmp_path / "model"
        _, settings = heads.add_head(tiny(variant), folder, method)
    keys, (prompts, params) = {**SMALL, "speculative_config": settings | FIXED_DEPTH}, workload()

    def twice(llm):
        """The second time, suffix decoding knows the answers."""
        return [each.token_ids for _ in range(2) for each in llm.generate(prompts, params)]

    with closing(load(folder, **keys, **sizes)) as llm:
        assert twice(llm) == twice(load(folder, **SMALL))
    assert llm.stats.drafted_tokens > 0
    assert method != "suffix" or min(llm.stats.accepted_by_position) > 0


@pytest.mark.parametrize(
    ("variant", "method", "sizes"),
    [
        pytest.param("gpt-oss", "eagle", layout(tp=2), marks=pytest.mark.full),
        pytest.param("deepseek-v3", "mtp", layout(dp=2, ep=True)),
        pytest.param("qwen3.5-moe", "mtp", layout(tp=2, dp=2, ep=True), marks=pytest.mark.full),
    ],
)
def test_ranks_give_each_request_its_own_depth(tiny, load, tmp_path, monkeypatch, variant, method, sizes):
    folder = tmp_path / "model"
    _, settings = heads.add_head(tiny(variant), folder, method)
    prompts, params = workload()
    prompts = [*prompts, [5, 6]]
    params = [*params, GUIDED.model_copy(update={"n": 1})]
    keys = SMALL | {"max_num_seqs": 8, "compilation_config": {"cudagraph_capture_sizes": [8]}}
    expected = load(folder, **keys).generate(prompts, params)
    with closing(load(folder, speculative_config=settings | {"method": "auto"}, **keys, **sizes)) as llm:
        drafts.script(llm, monkeypatch, prompts, expected, 0.9)
        drafts.choose_depths_at_random(llm, monkeypatch)
        guesses = drafts.guesses_of(llm, monkeypatch)
        completions = llm.generate(prompts, params)
    assert [each.token_ids for each in completions] == [each.token_ids for each in expected]
    assert min(len(guesses), *llm.stats.accepted_by_position[:3]) > 0


@pytest.mark.parametrize(
    ("variant", "method", "sizes"),
    [
        ("llama", "dspark", layout(tp=2)),
        pytest.param("qwen3.5-moe", "dflash", layout(tp=2, dp=2, ep=True), marks=pytest.mark.full),
        pytest.param("llama", "draft_model", layout(tp=2), marks=pytest.mark.full),
        pytest.param("granite-moe", "draft_model", layout(dp=2, ep=True), marks=pytest.mark.full),
    ],
)
def test_ranks_share_a_drafter_of_many_layers(tiny, load, tmp_path, monkeypatch, variant, method, sizes):
    head, settings = write_drafter(tiny(variant), tmp_path, method)
    with closing(check_head(partial(load, variant), head, settings, monkeypatch, **sizes)) as llm:
        completions = llm.generate([[5, 6], [7]], SAMPLED)
    expected = load(variant, **SMALL).generate([[5, 6], [7]], SAMPLED)
    assert [each.token_ids for each in completions] == [each.token_ids for each in expected]


def family(variant, platform, *, full=True, **sizes):
    name = "-".join([variant, platform, *(f"{key}{value:d}" for key, value in sizes.items())])
    return pytest.param(variant, platform, layout(**sizes), id=name, marks=[pytest.mark.full] * full)


@pytest.mark.parametrize(
    ("variant", "platform", "sizes"),
    [
        family("minimax-m2", "cpu", tp=2, ep=True, full=False),
        # Two ranks hold each KV head.
        family("minimax-m2", "reference", tp=4),
        # An odd number of ranks have unequal slices of every expert, and only one may add its bias.
        family("gpt-oss", "reference", dp=3),
        family("gpt-oss", "cpu", tp=2, ep=True),
        family("glm4-moe", "cpu", tp=2, ep=True),
        family("qwen3-next", "cpu", tp=2),
    ],
)
def test_a_family_on_ranks_agrees_with_transformers(load, tmp_path, variant, platform, sizes):
    """A family that has an MTP head drafts with it. `reference`, which rounds no input, runs MXFP4."""
    counts = {key: value for key, value in FOR_FOUR.items() if variant == "qwen3-next" or "linear" not in key}
    folder = plain = checkpoints.write(tmp_path / "source", variant, routers.make_random, **counts)
    keys = {"platform": platform, "num_gpu_blocks_override": 30, **SMALL, **sizes}
    if variant == "gpt-oss" and platform == "reference":
        folder, plain = mxfp4(plain, tmp_path)
    if variant in PLAIN_HEADS:
        folder = tmp_path / "mtp"
        PLAIN_HEADS[variant](plain, folder)
        keys["speculative_config"] = {"method": "mtp"} | FIXED_DEPTH
    prompts, params = workload()
    with closing(load(folder, **keys)) as llm:
        completions = llm.generate(prompts, params)
    assert llm.stats.replayed_steps > 0
    assert bool(llm.stats.drafted_tokens) == (variant in PLAIN_HEADS)
    for prompt, completion in zip(prompts, completions, strict=True):
        oracle.check_greedy_completion(plain, "float32", oracle.TOLERANCES["float32"], prompt, completion)
