"""Triton's metrics port, against what a client sees."""

import json
import re
import time
from pathlib import Path

import pytest

from tests.server.harness import PROMPT, Server, wait_for, write_repository


def test_tokens_and_latencies_are_those_that_a_client_sees(server, stream):
    sums = [
        f"{name}_seconds_sum"
        for name in ("time_to_first_token", "time_per_output_token", "e2e_request_latency")
    ]
    counts = [
        "prompt_tokens_total",
        "generation_tokens_total",
        "request_generation_tokens_sum",
        "request_params_n_sum",
    ]
    server.settled_steps()
    before = [server.metric(f"vllm:{name}") for name in sums + counts]
    started = time.monotonic()
    stream.send(
        f"{time.time_ns()} " + "word " * 200,
        stream=True,
        return_num_input_tokens=True,
        parameters={"max_tokens": 100, "ignore_eos": True},
    )
    response = stream.receive()
    first = time.monotonic() - started
    prompt_tokens = response.outputs["num_input_tokens"]
    stream.until_final()
    whole = time.monotonic() - started
    server.settled_steps()
    grown = [server.metric(f"vllm:{name}") - old for name, old in zip(sums + counts, before, strict=True)]
    assert grown[3:] == [prompt_tokens, 100, 100, 1]
    # A token may take any time to reach the client. test_limits.py bounds the latencies from below.
    to_first, per_token, to_last = grown[:3]
    assert 0 < to_first < first
    assert to_first < to_last < whole
    assert to_first + 99 * per_token == pytest.approx(to_last)


def test_the_gauges_follow_the_queue(server):
    def usage():
        return server.metric("vllm:kv_cache_usage_perc")

    with server.grpc() as stream:
        stream.send(PROMPT, parameters={"n": 11, "max_tokens": 2000, "ignore_eos": True})
        wait_for(lambda: server.running_and_waiting() == [8, 3] and 0 < usage() < 1)
    wait_for(lambda: [*server.running_and_waiting(), usage()] == [0, 0, 0])


def test_prefix_hits(server, stream):
    server.settled_steps()
    before = server.metric("vllm:prefix_cache_hits_total")
    stream.ask("hit" + " again" * 40, parameters={"n": 2, "max_tokens": 1})
    wait_for(lambda: server.metric("vllm:prefix_cache_hits_total") == before + 32)


def test_each_instance_serves_and_reports_its_expert_load(server, stream):
    def all_have_routed():
        for _ in range(8):
            stream.send("the", model="reasoner")
        assert not any(stream.until_final()[-1].error for _ in range(8))
        series = server.series("npu:expert_tokens_total", "reasoner")
        return len({labels["pid"] for labels, value in series if value}) == 2

    wait_for(all_have_routed)


# What the panels of vLLM's Grafana dashboard query, in its current and its earlier releases.
VLLM_HISTOGRAMS = [
    "e2e_request_latency_seconds",
    "inter_token_latency_seconds",
    "request_time_per_output_token_seconds",
    "time_per_output_token_seconds",
    "time_to_first_token_seconds",
    "request_prompt_tokens",
    "request_generation_tokens",
    "request_queue_time_seconds",
    "request_prefill_time_seconds",
    "request_decode_time_seconds",
    "request_max_num_generation_tokens",
]
VLLM_SERIES = [
    *(f"vllm:{name}_{part}" for name in VLLM_HISTOGRAMS for part in ("bucket", "sum", "count")),
    *(f"vllm:{name}_total" for name in ("prompt_tokens", "generation_tokens", "request_success")),
    *(f"vllm:num_requests_{state}" for state in ("running", "waiting")),
    *(f"vllm:{name}_cache_usage_perc" for name in ("kv", "gpu")),
]
SPECULATION_SERIES = {"npu:accepted_tokens_total", "npu:drafted_tokens_total", "npu:speculation_depth"}


def dashboard_series():
    """Each series that our dashboard queries, with the labels that it selects or groups by."""
    dashboard = json.loads((Path(__file__).parents[2] / "deploy/grafana-dashboard.json").read_text())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
    found = re.findall(r"(?:by \((\w+)\) \(rate\()?(\w+:\w+)\{(\w+)=", queries)
    assert len(found) == queries.count("{")
    return [(name, {selected, grouped} - {""}) for grouped, name, selected in found]


def assert_published(server, name, labels, model):
    series = server.series(name, model)
    assert series, name
    assert all(labels <= own.keys() for own, _ in series), name


def test_the_dashboards_find_their_series(server):
    for name in VLLM_SERIES:
        assert {labels["model_name"] for labels, _ in server.series(name)} == {"llm"}, name
    for name, labels in dashboard_series():
        if name not in SPECULATION_SERIES:
            assert_published(server, name, labels, "reasoner")


@pytest.mark.full
def test_with_speculation_and_a_served_name_our_dashboard_finds_all_its_series(tiny, tmp_path):
    settings = {
        "model": tiny("granite-moe"),
        "served_model_name": "team/model",
        "speculative_config": {"method": "ngram"},
        "max_num_seqs": 1,
    }
    with Server("--model-repository", write_repository(tmp_path, llm=settings)).wait_until_ready() as server:
        for name, labels in dashboard_series():
            assert_published(server, name, labels, "llm")
        assert server.series("vllm:num_requests_running")[0][0]["model_name"] == "team/model"


def test_every_gap_counts_and_the_phases_add_up(server, stream):
    phases = [f"request_{phase}_time_seconds_sum" for phase in ("queue", "prefill", "decode")]
    names = [*phases, "e2e_request_latency_seconds_sum"]
    names += ["inter_token_latency_seconds_sum", "inter_token_latency_seconds_count"]
    server.settled_steps()
    before = [server.metric(f"vllm:{name}") for name in names]
    stream.ask(PROMPT, parameters={"max_tokens": 9, "ignore_eos": True, "temperature": 0})
    wait_for(lambda: server.metric(f"vllm:{names[-1]}") == before[-1] + 8)
    grown = [server.metric(f"vllm:{name}") - old for name, old in zip(names, before, strict=True)]
    queue, prefill, decode, whole, gaps, _ = grown
    assert min(queue, prefill, decode) > 0
    assert queue + prefill + decode == pytest.approx(whole)
    assert gaps == pytest.approx(decode)
    buckets = server.series("vllm:inter_token_latency_seconds_bucket")
    counts = [count for _, count in sorted((float(labels["le"]), count) for labels, count in buckets)]
    assert counts == sorted(counts)
    assert counts[-1] == before[-1] + 8
