"""The stand-in for logits that have not been made."""

import dataclasses
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._paddle.sites import current_modes
from paddle_tp.fuse import containers
from paddle_tp.fuse.factors import Factors
from paddle_tp.fuse.interception import suspended
from paddle_tp.fuse.operands import Operands
from paddle_tp.fuse.report import Report
from paddle_tp.fuse.rules import COMMUTATIVE, RULES

# Paddle's C++ code rejects a stand-in by the name of its type, so that name says who made it.
TYPE_NAME = "logits that paddle_tp.patch deferred"
OPERATORS = tuple(
    f"__{name}__"
    for names in (
        "add radd sub rsub mul rmul truediv rtruediv pow rpow matmul rmatmul mod floordiv",
        "eq ne lt le gt ge neg abs getitem setitem bool float int array iter",
    )
    for name in names.split()
)
_WATCHERS = ("register_hook", "retain_grads")


class UnfusableError(TypeError):
    """The model did something to its logits that can be neither fused nor replayed."""


@dataclasses.dataclass(eq=False)
class Origin:
    """One deferred matmul, which all stand-ins that derive from it share."""

    report: Report
    taken: bool = False  # by a fused loss
    stale: bool = False  # that loss's backward has run, so the weight may have changed since


class DeferredLogits:
    """Looks like the logits, and holds their factors and the call that would have made them.

    It is no subclass of Tensor, since Paddle's kernels would take it for an empty one.
    """

    __slots__ = (
        *("__weakref__", "_children", "_factors", "_make", "_modes", "_parents", "_real"),
        *("_factor_states", "_operands", "origins"),
    )
    _children: "list[weakref.ref[DeferredLogits]]"
    _factors: Factors
    _make: Callable[[], Tensor]
    _modes: Callable[[], Any]
    _parents: "Sequence[DeferredLogits]"
    _real: Tensor | None
    _factor_states: list[Operands]  # its own, then its ancestors'
    _operands: Operands  # of `_make`
    origins: Sequence[Origin]

    def __init__(
        self,
        factors: Factors,
        make: Callable[[], Tensor],
        origins: Sequence[Origin],
        parents: "Sequence[DeferredLogits]" = (),
        arguments: Sequence[Any] = (),
    ) -> None:
        self._factors = factors if paddle.is_grad_enabled() else factors.detached()
        self._make, self._modes, self._real = make, current_modes(), None
        self._parents, self._children, self.origins = parents, [], origins
        self._operands = Operands(x for x in arguments if issubclass(type(x), Tensor))
        self._factor_states = [Operands(factors.tensors)]
        for parent in parents:
            parent._children.append(weakref.ref(self))
            self._factor_states += parent._factor_states

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Tensor

    def __repr__(self) -> str:
        return f"<{TYPE_NAME}, of shape {self.shape}>" if self._real is None else repr(self._real)

    def __len__(self) -> int:
        return self.shape[0]

    def __hash__(self) -> int:
        return id(self)

    def __getattr__(self, name: str) -> Any:
        if name in _WATCHERS and self.is_taken:
            raise UnfusableError(
                f"paddle_tp.patch has fused these logits' loss, so no gradient reaches them "
                f"for {name}. Call it before the loss, or undo the patch."
            )
        if self._real is not None:
            return getattr(self._real, name)
        if name in _DESCRIPTIONS:
            return _DESCRIPTIONS[name](self._factors)
        if inspect.isroutine(getattr(Tensor, name, None)):
            return functools.partial(_method(name), self)
        if not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return getattr(self.made(name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in DeferredLogits.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self.made(f"setting {name}"), name, value)

    @property
    def layout(self) -> Factors:
        """For where the vocabulary lies. Once the logits are made, only they hold the values."""
        return self._factors

    @property
    def is_taken(self) -> bool:
        return any(origin.taken for origin in self.origins)

    @property
    def is_made(self) -> bool:
        return self._real is not None

    def made(self, cause: str) -> Tensor:
        """The real logits, from the very calls that the model made."""
        if self._real is None:
            self._check_current(cause)
            for origin in self.origins:
                origin.report.note_made(f"the model applies {cause} to them", origin.taken)
            self._replay()
        return self._real

    def before_write(self, target: Tensor) -> None:
        """Make the logits now, if they or a later stand-in's depend on what `target` holds."""
        if self._real is not None or any(origin.stale for origin in self.origins):
            return
        if self._operands.overlap(target) or self._factor_states[0].overlap(target):
            self.made("an in-place change of the inputs that lead")
        for reference in self._children:
            if (child := reference()) is not None:
                child.before_write(target)

    def _replay(self) -> None:
        """All related stand-ins become real together, so that in-place changes act as in Paddle."""
        for parent in self._parents:
            parent._replay()
        if self._real is not None:
            return
        if self._operands.were_written:
            raise UnfusableError(
                "paddle_tp.patch deferred logits, and the model needs them after a tensor that "
                "they are made from had been changed in place."
            )
        factors = self._factor_states[0]
        with suspended(), self._modes(), self._operands.switched_back(), factors.switched_back():
            self._real = self._make()
        self._make, self._parents = Tensor, ()  # lets go of the arrays in between
        for reference in self._children:
            if (child := reference()) is not None:
                child._replay()

    def _check_current(self, cause: str) -> None:
        if any(origin.stale for origin in self.origins):
            problem = "after their loss's backward pass, when the weights may have changed"
        elif any(state.were_written for state in self._factor_states):
            problem = "after their hidden states, weight or bias had been changed in place"
        else:
            return
        raise UnfusableError(f"paddle_tp.patch deferred logits, and {cause} needs them {problem}.")


def _method(name: str) -> Callable[..., Any]:
    def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, name)(*args, **kwargs)

    return lambda *args, **kwargs: apply(name, call, args, kwargs)


_DESCRIPTIONS: dict[str, Callable[[Factors], Any]] = {
    "shape": lambda z: type(z.hidden.shape)(z.shape),
    "ndim": lambda z: z.hidden.ndim,
    "dim": lambda z: z.hidden.dim,
    "size": lambda z: type(z.hidden.size)(*_size_arguments(z)),
    "dtype": lambda z: getattr(paddle, z.dtype),
    "place": lambda z: z.hidden.place,
    "stop_gradient": lambda z: all(x.stop_gradient for x in z.tensors),
    "requires_grad": lambda z: not all(x.stop_gradient for x in z.tensors),
}
for _name in OPERATORS:
    setattr(DeferredLogits, _name, _method(_name))
DeferredLogits.__name__ = TYPE_NAME


def _size_arguments(z: Factors) -> tuple[Any, ...]:
    """`Tensor.size` is the number of entries. Since Paddle 3.3 it can be called for the shape."""
    return (z.shape,) if callable(z.hidden.size) else (math.prod(z.shape),)


def is_deferred(value: object) -> bool:
    return type(value) is DeferredLogits


def factors_of(value: Any) -> Factors | None:
    """None unless this is a stand-in whose logits have not been made."""
    if not is_deferred(value) or value._real is not None:
        return None
    value._check_current("the model")
    if any(state.were_switched for state in value._factor_states):
        value.made("a change of stop_gradient on the inputs that lead")
        return None
    return value._factors


def apply(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """`function(*args, **kwargs)`, where some arguments may be stand-ins."""
    parents = [*stand_ins(args), *stand_ins(kwargs)]
    if not parents:
        return function(*args, **kwargs)
    make = functools.partial(with_real_logits, name, function, args, kwargs)
    if name in RULES and all(map(factors_of, parents)):
        with suspended():
            factors = _by_rule(name, function, args, kwargs, len(parents))
        if factors is not None:
            return derive(factors, make, parents, _flat((*args, *kwargs.values())))
    return make()


def derive(
    factors: Factors,
    make: Callable[[], Tensor],
    parents: Sequence[DeferredLogits],
    arguments: Sequence[Any] = (),
) -> DeferredLogits:
    origins = [origin for z in parents for origin in z.origins]
    return DeferredLogits(factors, make, origins, parents, arguments)


def _flat(arguments: Sequence[Any]) -> list[Any]:
    """An index may be a tuple of tensors."""
    return [x for each in arguments for x in (each if type(each) is tuple else [each])]


def with_real_logits(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    args, kwargs = substitute((args, kwargs), lambda z: z.made(name))
    with suspended():
        return function(*args, **kwargs)


def _by_rule(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], count: int
) -> Factors | None:
    if name in COMMUTATIVE and len(args) == 2 and not is_deferred(args[0]):
        args = args[::-1]
    if not args or not is_deferred(args[0]) or count != sum(map(is_deferred, args[:2])):
        return None

    def again(x: Tensor) -> Tensor:
        return function(x, *args[1:], **kwargs)

    first, *rest = (factors_of(x) or x if is_deferred(x) else x for x in args)
    given = {key: x for key, x in kwargs.items() if key != "name" and x is not None}
    try:
        bound = inspect.signature(RULES[name]).bind(first, again, *rest, **given)
    except TypeError:  # an argument that the rule does not know
        return None
    return RULES[name](*bound.args, **bound.kwargs)


def stand_ins(value: Any) -> Iterator[DeferredLogits]:
    return containers.find(value, DeferredLogits)


def substitute(value: Any, change: Callable[[DeferredLogits], Any]) -> Any:
    return containers.substitute(value, DeferredLogits, change)
