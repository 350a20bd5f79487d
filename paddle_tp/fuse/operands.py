"""The tensors from which a stand-in's logits would be made, as they were at the time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from paddle import Tensor

from paddle_tp._paddle.sites import shares_memory


class Operands:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._states = [(x, x.inplace_version, x.stop_gradient) for x in tensors]

    @property
    def were_written(self) -> bool:
        return any(x.inplace_version != version for x, version, _ in self._states)

    @property
    def were_switched(self) -> bool:
        """Whether one has been frozen or thawed."""
        return any(x.stop_gradient != frozen for x, _, frozen in self._states)

    def overlap(self, target: Tensor) -> bool:
        return any(shares_memory(x, target) for x, _, _ in self._states)

    @contextmanager
    def switched_back(self) -> Iterator[None]:
        switched = [(x, frozen) for x, _, frozen in self._states if x.stop_gradient != frozen]
        for x, frozen in switched:
            x.stop_gradient = frozen
        try:
            yield
        finally:
            for x, frozen in switched:
                x.stop_gradient = not frozen
