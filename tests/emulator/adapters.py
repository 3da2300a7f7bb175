"""What every accelerator platform must get right with LoRA adapters."""

from tests.emulator import scenarios
from tests.support import adapters


def check_adapters(llm, source, folders):
    adapters.check_mixed_batch(llm, source, folders, scenarios.dtype_of(llm), scenarios.tolerance_of(llm))
    assert llm.stats.replayed_steps > llm.stats.piecewise_steps


def check_swap_beside_a_stream(llm, memory, running, swapped_in):
    """Each step synchronises once, and the slot is written only while no step is in flight."""
    engine = llm._engine
    loader = engine.runner.adapter_loader
    advance = loader.advance

    def advance_between_steps(order):
        assert memory.replaying is None
        report = advance(order)
        # A slow reader would otherwise outlast the stream.
        loader._reading[1].result()
        return report

    loader.advance = advance_between_steps
    stream = llm.stream([5, 6], adapters.greedy(running, max_tokens=400, logprobs=None))
    next(stream)
    next(stream)
    assert engine._in_flight
    (request,) = engine.intake.accept([5, 6], adapters.greedy(swapped_in, max_tokens=1))
    engine.add(request)
    assert engine.stats.waiting == 1
    while not request.ended:
        memory.counts.clear()
        assert engine.step()
        assert memory.counts["synchronisations"] == 1
    assert request.error is None
    stream.close()
