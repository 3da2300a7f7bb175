"""Muon for matrices, which learns more from little text than Adam does. torch has it only from 2.9."""

from collections.abc import Iterable

import torch
from torch import Tensor

_MATRIX_RATE = 0.01
_VECTOR_RATE = 0.01
_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.03
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Optimiser:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        parameters = list(parameters)
        self._momenta = {each: torch.zeros_like(each) for each in parameters if each.dim() == 2}
        self._adam = torch.optim.Adam([each for each in parameters if each.dim() == 1])

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """`rate` is a share of the highest learning rate."""
        self._adam.param_groups[0]["lr"] = _VECTOR_RATE * rate
        self._adam.step()
        size = _MATRIX_RATE * rate
        for matrix, momentum in self._momenta.items():
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            direction = _orthogonalise(matrix.grad.lerp(momentum, _MOMENTUM))
            matrix.mul_(1 - size * _WEIGHT_DECAY)
            matrix.sub_(direction, alpha=size * max(1, len(matrix) / matrix.shape[1]) ** 0.5)


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Approximately."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    x: Tensor = matrix / (matrix.norm() + 1e-12)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
