"""The ranks' slices of [batch, time, hidden] activations, during one call of a model."""

from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._paddle.autograd import custom_gradient
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.tensors import contiguous, join, narrow, pad, resized
from paddle_tp.comm import collectives
from paddle_tp.plan.scope import current_scope, tensors_in

TIME = 1


class TimeSlices:
    """Time is padded to a multiple of the ranks, so slices are equal and none is empty.

    So no rank has to ask another for a size. The padding is dropped whenever slices are gathered,
    and thus gets no gradient. Every rank builds the same graph, whatever its slice holds, because
    backward orders its collectives by the graph's shape.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.running = True  # False once only a recompute can still come
        self.is_split = False  # whether the activations are slices at this point of the call
        self.opener: Any = None  # the layer at which they were split
        self.tracks_gradients = paddle.is_grad_enabled()
        self.batch = self.length = 0
        self.first_arguments: list[Tensor] = []  # the first block's, which are whole
        self.views: list[Tensor] = []  # the parameters that were read between the blocks
        self.whole: dict[str, list[int]] = {}  # by block, the positions of its whole arguments

    @property
    def size(self) -> int:
        return -(-self.length // self.group.nranks)

    def split(self, x: Tensor) -> Tensor:
        """Begin the region: whole activations with full gradients become slices."""
        self.batch, self.length = x.shape[:2]
        # Copies of a real token, unlike zeros, are safe in any norm.
        last = narrow(x, TIME, self.length - 1, self.length).detach()
        padding = [last] * (self.size * self.group.nranks - self.length)
        padded = join([x, *padding], TIME) if padding else x
        return collectives.split(padded, self.group, TIME, self._sizes)

    def gather(self, x: Tensor) -> Tensor:
        """End the region."""
        return self._unpadded(collectives.gather(x, self.group, TIME, self._sizes))

    def all_gather(self, x: Tensor) -> Tensor:
        return self._unpadded(collectives.all_gather(x, self.group, TIME, self._sizes))

    def reduce_scatter(self, name: str, x: Tensor) -> Tensor:
        if x.ndim != 3 or list(x.shape[:2]) != [self.batch, self.length]:
            raise ValueError(
                f"Under sequence parallelism, the last linear of {name} must get [batch, time, "
                f"features] = [{self.batch}, {self.length}, ...], but gave {list(x.shape)}."
            )
        padded = pad(x, TIME, self.size * self.group.nranks)
        return collectives.reduce_scatter(padded, self.group, TIME, self._sizes)

    def among_zeros(self, x: Tensor) -> Tensor:
        """The whole length, with zeros for the other ranks' tokens. Nothing is sent."""
        return custom_gradient(self._among_zeros, lambda gradient: [self.take(gradient)], [x])

    def own(self, x: Tensor) -> Tensor:
        """The reverse of `among_zeros`."""
        if x.ndim != 3 or x.shape[TIME] != self.length:
            raise ValueError(
                f"Under sequence parallelism a split layer must return [batch, {self.length}, "
                f"hidden], got {list(x.shape)}."
            )
        return custom_gradient(self.take, lambda gradient: [self._among_zeros(gradient)], [x])

    def take(self, x: Tensor) -> Tensor:
        """This rank's slice of a whole tensor, with zeros for the padding."""
        return contiguous(pad(narrow(x, TIME, *self.bounds), TIME, self.size))

    def only_slice(self, name: str, inputs: Any) -> Tensor:
        """The one input of the layer `name` that is a slice."""
        found = {id(x): x for x in tensors_in(inputs) if x.ndim == 3 and x.is_floating_point()}
        slices = [x for x in found.values() if list(x.shape[:2]) == [self.batch, self.size]]
        # With a single token, whole tensors such as rotary angles have a slice's shape too.
        if not slices or (len(slices) > 1 and self.length > 1):
            raise ValueError(
                f"Under sequence parallelism, {name} must get one slice of the hidden states, of "
                f"shape [{self.batch}, {self.size}, hidden], but its 3-D inputs have the shapes "
                f"{[list(x.shape) for x in found.values()]}."
            )
        return slices[0]

    @property
    def bounds(self) -> tuple[int, int]:
        """This rank's real tokens."""
        start = self.group.rank * self.size
        return min(start, self.length), min(start + self.size, self.length)

    @property
    def _sizes(self) -> list[int]:
        return [self.size] * self.group.nranks

    def _unpadded(self, x: Tensor) -> Tensor:
        return contiguous(narrow(x, TIME, 0, self.length))

    def _among_zeros(self, x: Tensor) -> Tensor:
        start, stop = self.bounds
        before, after = (
            paddle.zeros(resized(x.shape, TIME, size), x.dtype)
            for size in (start, self.length - stop)
        )
        return join([before, narrow(x, TIME, 0, stop - start), after], TIME)


def running_tokens(name: str, sliced: bool) -> TimeSlices | None:
    """The slices that the layer `name` works on, if it is `sliced`: inside the split region."""
    tokens = getattr(current_scope(), "tokens", None)
    if tokens is not None and not tokens.running:
        return tokens if sliced else None
    if sliced != (tokens is not None and tokens.is_split):
        raise RuntimeError(
            f"{name} was used {'outside' if sliced else 'inside'} the sequence-parallel region, "
            "which runs from the first block to the last. Call the model as a whole, and "
            "recompute only through fleet's recompute."
        )
    return tokens if sliced else None
