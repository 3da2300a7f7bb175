"""What every accelerator platform must get right with images."""

from npu_runtime import SamplingParams
from tests.emulator import scenarios
from tests.support import images


def check_images(llm, folder):
    images.check_engine(llm, folder, scenarios.dtype_of(llm), scenarios.tolerance_of(llm))


def decode_step_of(llm, memory, prompt):
    """What the host does in one decode step, and the calls that the device runs."""
    stream = llm.stream(prompt, SamplingParams(temperature=0, ignore_eos=True))
    for _ in range(3):
        memory.counts.clear()
        memory.calls.clear()
        next(stream)
    step = (dict(memory.counts), dict(memory.calls))
    stream.close()
    return step
