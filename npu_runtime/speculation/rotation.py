"""Lets a head read a model that QuaRot has rotated.

QuaRot multiplies the residual stream by an orthogonal matrix Q, and folds the gains of each norm into the
matrices after it.
"""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.checkpoint.integer_scheme import IntegerScheme
from npu_runtime.checkpoint.tensor_files import Safetensors
from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.vocabulary import Embedding
from npu_runtime.layers.weights import TensorSource, Weights
from npu_runtime.platforms.linear import Linear

# The gains of the model's last norm, as a matrix in the rotated basis. ModelSlim stores it for GLM-5's head.
GAINS = "rot.weight"


def load_turn_back(weights: Weights, width: int) -> Linear:
    """Multiplies by the inverse of Q.

    Folding that into the head's weights would not pass the norms of EAGLE-3.1, and would take a second copy
    of the model's embedding.
    """
    return _load_square(weights, "global_rotation", width)


def borrow_embedding(embedding: Embedding, turn_back: Linear | None) -> Callable[[Tensor], Tensor]:
    """The model's embedding, in the head's basis."""
    if turn_back is None:
        return embedding
    return lambda token_ids: turn_back(embedding(token_ids))


def rotation_to_undo(config: EngineConfig, architecture: Architecture) -> Path | None:
    """The file with Q, if the head was trained on the model before its rotation."""
    settings = config.speculative_config
    return architecture.rotation_file if settings and settings.method not in ("mtp", "draft_model") else None


def open_rotation(path: Path) -> TensorSource:
    if not path.is_file():
        raise ConfigError(f"the draft head needs {path}, which ModelSlim's description names as its rotation")
    return Safetensors(path.parent, entry=path)


def load_gains(weights: Weights, width: int) -> Linear | None:
    return _load_square(weights, GAINS, width) if weights.has(GAINS) else None


def lacks_gains(architecture: Architecture, tensors: TensorSource) -> bool:
    scheme = architecture.scheme
    return isinstance(scheme, IntegerScheme) and scheme.head_needs_rotation and not tensors.has(GAINS)


def _load_square(weights: Weights, name: str, width: int) -> Linear:
    """In floats, since these matrices carry the outliers that the rotation is meant to keep from int8."""
    weights = weights.in_float()
    return weights.ops.pack_linear(weights.finish([weights.matrix(name, width, width)]), None)
