"""Triton's metrics port, against what a client sees."""

import time

import pytest

from tests.server.harness import PROMPT, wait_for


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
    prompt_tokens, first = stream.receive().outputs["num_input_tokens"], time.monotonic() - started
    stream.until_final()
    whole = time.monotonic() - started
    server.settled_steps()
    grown = [server.metric(f"vllm:{name}") - old for name, old in zip(sums + counts, before, strict=True)]
    assert grown[3:] == [prompt_tokens, 100, 100, 1]
    assert grown[:3] == pytest.approx([first, (whole - first) / 99, whole], rel=0.25)


def test_the_gauges_follow_the_queue(server):
    def gauges():
        return [server.metric(f"vllm:{name}") for name in ("num_requests_running", "num_requests_waiting")]

    with server.grpc() as stream:
        stream.send(PROMPT, parameters={"n": 11, "max_tokens": 2000, "ignore_eos": True})
        wait_for(lambda: gauges() == [8, 3])
        assert 0 < server.metric("vllm:kv_cache_usage_perc") < 1
    wait_for(lambda: [*gauges(), server.metric("vllm:kv_cache_usage_perc")] == [0, 0, 0])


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
