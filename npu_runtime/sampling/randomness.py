"""Random numbers as a function of a seed and an output position, whatever else is in the batch."""

import numpy as np
from numpy.typing import NDArray

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def stream_key(seed: int) -> np.uint64:
    """Scrambles a seed of any size, so that neighbouring seeds give unrelated streams."""
    key: np.uint64 = np.random.SeedSequence([abs(seed), int(seed < 0)]).generate_state(1, np.uint64)[0]
    return key


def uniforms(keys: NDArray[np.uint64], positions: NDArray[np.int32]) -> NDArray[np.float32]:
    """Element `position` of each key's SplitMix64 stream, in [0, 1)."""
    state = keys + positions.astype(np.uint64) * _GOLDEN_GAMMA
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray((state >> np.uint64(40)) * 2.0**-24, np.float32)
