"""`LLM.stream_async`."""

import asyncio
import threading

import pytest

from npu_runtime import InvalidRequestError, SamplingParams
from tests.support.checkpoints import random_prompts

STREAMS = 48
LONG = SamplingParams(max_tokens=600, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(load):
    return load(max_num_seqs=STREAMS, enforce_eager=True)


class Gate:
    """Lets the engine's steps through one at a time."""

    def __init__(self, llm, monkeypatch):
        self.steps = 0
        self._permits = threading.Semaphore(0)
        step = llm._engine.step

        def gated_step():
            assert self._permits.acquire(timeout=60)
            self.steps += 1
            return step()

        monkeypatch.setattr(llm._engine, "step", gated_step)

    def allow(self, steps):
        self._permits.release(steps)


async def tokens_of(stream):
    return [token async for part in stream for token in part.token_ids]


def wait_for_the_thread():
    for thread in threading.enumerate():
        if thread.name == "async-streams":
            thread.join(60)
            assert not thread.is_alive()


def test_many_streams_share_batches_while_the_loop_goes_on(llm, monkeypatch):
    prompts = random_prompts(*[5] * STREAMS)
    params = SamplingParams(seed=1, max_tokens=10, ignore_eos=True)
    expected = [completion.token_ids for completion in llm.generate(prompts, params)]
    gate = Gate(llm, monkeypatch)

    async def main():
        answers = asyncio.gather(*(tokens_of(llm.stream_async(prompt, params)) for prompt in prompts))
        # The first step is stuck meanwhile, so this ends only if no stream blocks the loop or holds a thread.
        # A stream moves from the arrivals to the engine, so in this order none is counted twice.
        while len(llm._engine._requests) + len(llm._async_streams._arrivals) < STREAMS:
            await asyncio.sleep(0.01)
        gate.allow(1000)
        return await answers

    assert asyncio.run(main()) == expected
    assert gate.steps < 2 * params.max_tokens
    wait_for_the_thread()


@pytest.mark.parametrize("ending", ["cancel", "close", "drop"])
def test_an_abandoned_stream_cancels_its_request(llm, monkeypatch, ending):
    gate = Gate(llm, monkeypatch)

    async def main():
        stream = llm.stream_async("the", LONG)
        gate.allow(1)
        await anext(stream)
        if ending == "cancel":
            task = asyncio.create_task(tokens_of(stream))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        elif ending == "close":
            await stream.aclose()
        else:
            del stream
            await asyncio.sleep(0.01)
        gate.allow(1000)
        await asyncio.to_thread(wait_for_the_thread)

    asyncio.run(main())
    assert gate.steps <= 2
    assert not llm._engine._requests


def test_a_bad_request_and_a_blocking_call_leave_a_stream_unharmed(llm):
    params = SamplingParams(seed=2, n=2, max_tokens=40, ignore_eos=True)

    async def main():
        answers = [[], []]
        async for part in llm.stream_async("the", params):
            if not any(answers):
                with pytest.raises(InvalidRequestError, match="empty"):
                    await tokens_of(llm.stream_async(""))
                expected = llm.generate("the", params)
            answers[part.index] += part.token_ids
        assert answers == [completion.token_ids for completion in expected]

    asyncio.run(main())


def test_a_failed_step_reaches_the_stream_and_the_next_one_works(llm, monkeypatch):
    def fail():
        raise RuntimeError("the device is gone")

    with monkeypatch.context() as patch:
        patch.setattr(llm._engine, "step", fail)
        with pytest.raises(RuntimeError, match="the device is gone"):
            asyncio.run(tokens_of(llm.stream_async("the", LONG)))
    assert len(asyncio.run(tokens_of(llm.stream_async("the", SamplingParams(ignore_eos=True))))) == 16
    wait_for_the_thread()
    assert not llm._engine._requests
