"""The known chips. docs/ascend.md shows their limits to users."""

from npu_runtime.errors import ConfigError
from npu_runtime.platforms.ascend.chip import Chip
from npu_runtime.platforms.ascend.chip_310p import ASCEND_310P
from npu_runtime.platforms.ascend.chip_a2 import ASCEND_A2
from npu_runtime.platforms.ascend.chip_a3 import ASCEND_A3

CHIPS = (ASCEND_A2, ASCEND_A3, ASCEND_310P)


def chip_for(soc_version: int) -> Chip:
    for chip in CHIPS:
        if soc_version in chip.soc_versions:
            return chip
    known = ", ".join(f"{chip.name} ({chip.soc_versions[0]} to {chip.soc_versions[-1]})" for chip in CHIPS)
    raise ConfigError(
        f"this NPU has SoC version {soc_version}, which is none of {known}; "
        "to try it as one of them, set 'platform' in model.json"
    )
