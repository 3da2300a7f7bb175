"""What `selftest` finds out about an engine that takes images."""

import math
import time
from typing import TYPE_CHECKING

from npu_runtime.sampling.params import SamplingParams

if TYPE_CHECKING:
    from npu_runtime.diagnostics.engine_checks import Subject

# A thin image has few tiles.
_SIZE = (256, 32)


def try_image(llm: "Subject") -> tuple[bool, str]:
    """Runs the tower on two small images, which must give finite logprobs, and different ones."""
    # Imported here, since most models take no images.
    from PIL import Image

    assert llm.engine.image_format
    token_ids = [llm.engine.image_format.image_token_id, 0]
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=0)
    sums = []
    for image in (Image.linear_gradient("L"), Image.radial_gradient("L")):
        started = time.perf_counter()
        prompt = {"prompt_token_ids": token_ids, "multi_modal_data": {"image": image.resize(_SIZE)}}
        (completion,) = llm.generate(prompt, params, use_tqdm=False)
        sums.append(completion.cumulative_logprob or 0)
    detail = f"{completion.num_prompt_tokens} tokens in {time.perf_counter() - started:.2f} s"
    if sums[0] == sums[1]:
        return False, f"{detail}, but two images gave the same logprobs"
    return all(map(math.isfinite, sums)), detail
