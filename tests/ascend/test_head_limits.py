"""A draft head has attention of its own, which must keep the chip's limits as the model's does."""

import pytest

from npu_runtime import ConfigError, SamplingParams
from tests.support.shaped_heads import write_eagle_with_layer_of, write_head

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
FALLBACK = {"fallback_operators": ["paged_attention"]}


@pytest.mark.parametrize(
    ("chip", "sizes", "cause", "remedy"),
    [
        ("a2", {"head_size": 24}, "in steps of 16 up to 512, not 24", FALLBACK),
        ("310p", {"head_size": 256}, "'block_size' cannot be 128 .* valid value is 64", {"block_size": 64}),
        pytest.param("310p", {"head_size": 272}, "up to 256, not 272", FALLBACK, marks=pytest.mark.full),
        pytest.param("a2", {"heads": 288, "head_size": 16}, "256 heads", FALLBACK, marks=pytest.mark.full),
    ],
)
def test_a_head_beyond_the_chips_limits_is_refused_with_a_remedy_that_works(
    emulate, load_emulated, tmp_path, chip, sizes, cause, remedy
):
    emulate(chip)
    keys = {"speculative_config": write_head(tmp_path, "mtp", **sizes), "block_size": None}
    with pytest.raises(ConfigError, match=f"the draft head in .*{cause}"):
        load_emulated(**keys)
    llm = load_emulated(**keys | remedy)
    llm.generate([[5, 6]], GREEDY)
    assert llm.stats.drafted_tokens


def test_a_head_with_latent_attention_that_the_chip_cannot_run_is_refused(emulate, load_emulated, tmp_path):
    settings = write_eagle_with_layer_of(tmp_path, "deepseek-v3")
    emulate("310p")
    with pytest.raises(ConfigError, match=r"the draft head in .*no latent attention"):
        load_emulated(speculative_config=settings)
    emulate("a2")
    with pytest.raises(ConfigError, match=r'the draft head in .*"fallback_operators": \["latent_attention"'):
        load_emulated(speculative_config=settings)
    llm = load_emulated(speculative_config=settings, fallback_operators=["latent_attention"])
    llm.generate([[5, 6]], GREEDY)
    assert llm.stats.drafted_tokens
