"""Finds a draft head that is stored apart from its model."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from npu_runtime.checkpoint.download import model_folder
from npu_runtime.checkpoint.file_names import entry_file
from npu_runtime.checkpoint.hub_source import WEIGHTS
from npu_runtime.checkpoint.schemes import read_scheme
from npu_runtime.checkpoint.tensor_files import Safetensors
from npu_runtime.config import local_folder
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import TensorSource
from npu_runtime.validation import quote, read_json_object

# Some DFlash heads keep the mask token's embedding in this pickle. It is fetched only so as to refuse them.
MASK_FILE = "mask_embedding.pt"
# Most EAGLE heads are published only as a pickle.
_CONVERSION = (
    'python -c "import torch, safetensors.torch as s; s.save_file({k: v.contiguous().clone() for k, v in '
    "torch.load('pytorch_model.bin', 'cpu', weights_only=True).items()}, 'model.safetensors')\""
)


class HeadFiles(NamedTuple):
    folder: Path
    tensors: TensorSource
    names: Collection[str] = ()  # of all stored tensors, if the files are at hand
    # Has the matrix that QuaRot has turned the model's residual stream by, if the head must turn that back.
    rotation: TensorSource | None = None


def find_head(name: str, download_dir: str | None = None) -> HeadFiles:
    """Downloads the head if need be, and reads no tensor. A head that is only a pickle is refused here."""
    folder = model_folder(name, [WEIGHTS, MASK_FILE], download_dir)
    scheme = read_scheme(folder, read_json_object(folder / "config.json"))
    if not entry_file(folder):
        download = "" if local_folder(name) else f"get it with `hf download {name} --local-dir DIR`, "
        raise ConfigError(
            f"the draft head {quote(name)} has no model.safetensors. A pytorch_model.bin is a pickle, which "
            f"is never loaded. To convert one, {download}run this in the folder that holds it and its "
            f"config.json, and name that folder as the head:\n  {_CONVERSION}"
        )
    files = Safetensors(folder, scheme)
    return HeadFiles(folder, files.as_source(), files.names)
