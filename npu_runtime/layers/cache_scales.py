"""Loads the static scales that ModelSlim calibrates for an int8 KV cache."""

import torch
from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Outputs, Weights
from npu_runtime.platforms.operands import CacheCalibration, StaticScales
from npu_runtime.platforms.operators import Operators

SCALE_NAME = "kv_cache_scale"
_ZERO_POINT_NAME = "kv_cache_offset"


def load_calibration(weights: Weights, keys: Outputs, values: Outputs) -> CacheCalibration | None:
    """Returns None for a layer without such scales, which then finds a scale for each token."""
    if not any(weights.has(f"{projection.name}.{SCALE_NAME}") for projection in (keys, values)):
        return None
    return CacheCalibration(_load(weights, keys), _load(weights, values))


def place_scales(ops: Operators, scales: Tensor, zero_points: Tensor) -> StaticScales:
    """The arguments have one number for each feature of each KV head."""
    # The inverse of a smaller scale would overflow.
    scales = scales.clamp(min=torch.finfo(ops.dtype).tiny).to(ops.dtype)
    return StaticScales(
        factors=ops.place(1 / scales.float()),
        zero_points=ops.place(zero_points),
        scales=ops.place(scales[None]),
        offsets=ops.place(-zero_points[None]),
    )


def _load(weights: Weights, projection: Outputs) -> StaticScales:
    scales = _read(weights, projection, SCALE_NAME)
    zero_points = torch.zeros_like(scales)
    if weights.has(f"{projection.name}.{_ZERO_POINT_NAME}"):
        zero_points = _read(weights, projection, _ZERO_POINT_NAME)
    # The operators' trial builds the layers from tensors that have no values.
    if not scales.is_meta and not ((scales >= 0) & scales.isfinite() & zero_points.isfinite()).all():
        raise ConfigError(
            f"the KV cache's scales or offsets for {weights.prefix}{projection.name} are negative or not "
            "finite; calibrate the checkpoint again, or remove 'kv_cache_dtype'"
        )
    return place_scales(weights.ops, scales, zero_points)


def _read(weights: Weights, projection: Outputs, name: str) -> Tensor:
    return weights.exact(f"{projection.name}.{name}", projection.total, part=(projection.taken,))
