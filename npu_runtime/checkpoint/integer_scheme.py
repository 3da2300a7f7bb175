"""What the schemes with integer weights have in common. It needs no torch, so a download can use it."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote

# The 4-bit kernels take groups whose size is a multiple of this.
GROUP_STEP = 32


class StoredFormat(NamedTuple):
    """How a checkpoint's JSON files say that a projection is quantised."""

    bits: int
    group_size: int | None = None  # None if each output has one scale
    symmetric: bool = True
    int8_inputs: bool = False
    # Whether activation order has scattered each group over the row.
    reordered: bool = False


W8A8 = StoredFormat(8, int8_inputs=True)
W8A16 = StoredFormat(8)


class IntegerScheme(ABC):
    # The values of 'quantization' in model.json that agree with it. The first is its own name.
    keys: ClassVar[tuple[str, ...]]
    # The distinct formats that its projections may have.
    formats: list[StoredFormat]
    # Whether the residual stream is in another basis than the original model's.
    rotated = False
    # Whether the built-in MTP head expects a further rotation of its input at run time.
    head_needs_rotation = False
    # The file with the matrix that has turned the residual stream, if the checkpoint names one.
    rotation_file: str | None = None

    @abstractmethod
    def format_of(self, module: str) -> StoredFormat | None:
        """Returns None for a module that stays in floats."""

    def has_bits(self, bits: int) -> bool:
        return any(each.bits == bits for each in self.formats)

    def format_of_quantised(self, module: str) -> StoredFormat:
        """For a module whose tensors show that it is quantised, even if the JSON files do not name it."""
        if len(self.formats) == 1:
            return self.formats[0]
        return self.format_of(module) or self.formats[0]

    def calibrated(self, module: str) -> bool:
        """Whether an input scale that is stored for this projection is meant to be used."""
        return True

    def is_weight_only(self, module: str) -> bool:
        """Whether the inputs of this int8 projection must stay floats."""
        return False

    def doubled_norms(self) -> dict[str, str]:
        """Maps each norm that is stored both smoothed and plain to a float projection that reads it."""
        return {}


def read_group_size(given: Any, folder: Path) -> int | None:
    """Returns None for one group in each row, which the formats write as -1, 0 or null."""
    if given in (-1, 0, None):
        return None
    if not isinstance(given, int) or given < 0 or given % GROUP_STEP:
        raise unsupported(folder, f"groups of {quote(given)} weights, not a multiple of {GROUP_STEP}")
    return given


def whole_row_group(inputs: int) -> int:
    """Returns the size of the smallest group that holds a whole row of this many inputs."""
    return inputs + -inputs % GROUP_STEP


def text_name(module: str) -> str:
    """Returns the name that the module has in a checkpoint without a vision tower."""
    return module.replace("language_model.", "")


def unsupported(folder: Path, what: str) -> ConfigError:
    return ConfigError(
        f"the checkpoint in {folder} is quantised with {what}, which is not supported. These are: 4-bit AWQ "
        "and GPTQ, W4A16, W4A8 and W8A8 from compressed-tensors, W4A8, W8A8, W8A8S and W8A16 from "
        'ModelSlim, block-wise FP8, gpt-oss\'s MXFP4, and a 16-bit checkpoint with "quantization": '
        '"int8" or "int4"'
    )
