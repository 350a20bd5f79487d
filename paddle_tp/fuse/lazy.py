"""Lazy logits: tensors that hold their factors, and become real in place when they are needed.

A deferred matmul starts a `Product`, which records each call that the model makes on its result.
Replaying those calls gives the very tensors and graph that the model would have had.
"""

import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle import sites
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import is_eager_parameter
from paddle_tp._paddle.tensors import to_host_together
from paddle_tp._tree import leaves, map_leaves
from paddle_tp.comm.agreement import Agreement
from paddle_tp.fuse.call import Call, suspended
from paddle_tp.fuse.rules import COMMUTATIVE, MAY_ALIAS, RULES, Factors

Function = Callable[..., Any]
# Paddle's C++ code rejects lazy logits by the name of their type, so that name says who made them.
TYPE_NAME = "lazy logits of paddle_tp.patch"


class UnfusableError(TypeError):
    """The model did something to its logits that can be neither fused nor replayed."""


class _LikeTensor(type):
    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Tensor  # `register_buffer` compares types

    __hash__ = type.__hash__


class Logits(Tensor, metaclass=_LikeTensor):
    """The class of logits that were lazy, and are real now."""

    __slots__ = ("_node", "_product")
    _node: "Node"
    _product: "Product"

    def register_hook(self, hook: Function) -> Any:
        return Tensor.register_hook(_watched(self, "register_hook"), hook)

    def retain_grads(self) -> None:
        Tensor.retain_grads(_watched(self, "retain_grads"))


def _watched(logits: Logits, name: str) -> Logits:
    if logits._product.fused:
        raise UnfusableError(
            f"paddle_tp.patch has fused these logits' loss, so its gradient does not reach them "
            f"for {name}. Call their retain_grads() before the loss, or undo the patch."
        )
    return make_real(logits, name)


def partial_gradients(stock: Function, outputs: Any, inputs: Any, *args: Any) -> Any:
    """The kernel of `paddle.grad`, which would leave a fused loss's term out for its logits."""
    for logits in leaves(inputs, Logits):
        _watched(logits, "paddle.grad")
    return with_real_logits("paddle.grad", stock, (outputs, inputs, *args), {})


class _WithoutTensor(_LikeTensor):
    def mro(cls) -> list[type]:
        return [cls, Logits, object]


class LazyLogits(Logits, metaclass=_WithoutTensor):
    """The class of the same objects until they are made.

    They have a Tensor's memory layout, so they can change their class and take a tensor in. But
    Tensor is left out of this class's method resolution order, which is what Paddle's C++ code
    looks at. So a kernel that is not intercepted rejects them, and never reads an empty tensor.
    """

    __slots__ = ()
    __array_ufunc__ = None  # as in Tensor: NumPy's operators leave the work to ours

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Tensor

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in _DESCRIPTIONS:
            return _DESCRIPTIONS[name](self._node.factors)
        if not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        if callable(getattr(Tensor, name)):
            return functools.partial(_method(name), self)
        return getattr(make_real(self, name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Logits.__slots__:
            vars(Logits)[name].__set__(self, value)
        else:
            setattr(make_real(self, f"setting {name}"), name, value)


def _method(name: str) -> Function:
    def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, name)(*args, **kwargs)

    return lambda *args, **kwargs: apply(name, call, args, kwargs)


_DESCRIPTIONS: dict[str, Callable[[Factors], Any]] = {
    "shape": lambda z: type(z.hidden.shape)(z.shape),
    "ndim": lambda z: z.hidden.ndim,
    "dim": lambda z: z.hidden.dim,
    "size": lambda z: type(z.hidden.size)(z.shape),
    "dtype": lambda z: getattr(paddle, z.dtype),
    "place": lambda z: z.hidden.place,
    "device": lambda z: z.hidden.device,
    "is_cuda": lambda z: z.hidden.is_cuda,
    "is_floating_point": lambda z: z.hidden.is_floating_point,
    "numel": lambda z: lambda: paddle.full([], math.prod(z.shape), "int64"),
    "stop_gradient": lambda z: all(x.stop_gradient for x in z.tensors),
    "requires_grad": lambda z: not all(x.stop_gradient for x in z.tensors),
}
# Python looks operators and protocols up on the class, past `__getattr__`.
for _name, _value in vars(Tensor).items():
    if _name.startswith("__") and callable(_value):
        if _name == "__hash__":
            setattr(LazyLogits, _name, _value)
        elif _name not in ("__new__", "__init__", *vars(LazyLogits)):
            setattr(LazyLogits, _name, _method(_name))
LazyLogits.__name__ = TYPE_NAME
_set_class = vars(object)["__class__"].__set__


class Node:
    """One recorded call, in whose arguments nodes take the place of lazy logits."""

    def __init__(self, factors: Factors, function: Function, args: Any, kwargs: Any) -> None:
        self.factors: Any = factors if paddle.is_grad_enabled() else factors.detached()
        self.call: Any = function, args, kwargs, sites.current_modes()
        self.axis, self.shard_of = factors.axis, factors.group if factors.is_shard else None
        self.logits: Callable[[], Logits | None] = lambda: None  # a weak reference
        self.communicates = False  # so all ranks replay it, whether they need it or not
        self.is_logits = True  # and not only of their shape
        self.handed_on = False  # to a later call

    def parents(self) -> Iterable["Node"]:
        return leaves(self.call[1:3], Node)


class Product:
    """A deferred matmul, and all that was derived from it. They become real together."""

    def __init__(self, call: Call, factors: Factors, group: Group | None) -> None:
        self.call: Call | None = call
        self.report, self.group = call.report, group  # whose ranks must all make it, or none
        self.nodes: list[Node] = []  # none once it is real
        self.operands: dict[int, tuple[Tensor, int, bool]] = {}  # with version and stop_gradient
        self.weights = factors.tensors[1:]
        self.samples: list[Tensor] = []  # of the weights, once it has been handed on
        self.size = math.prod(factors.shape) * factors.hidden.element_size()
        self.needs_gradient = paddle.is_grad_enabled() and _DESCRIPTIONS["requires_grad"](factors)
        self.fused = False  # into a loss
        self.losses: list[weakref.ref[Any]] = []  # each lives as long as one such loss's graph
        self.problem: str | None = None  # why it can no longer be made

    def record(self, node: Node, operands: Iterable[Any], logits: Logits | None = None) -> Logits:
        """The lazy logits of a new node: new ones, or `logits` if the call changed them."""
        for x in (*operands, *node.factors.tensors):
            if issubclass(type(x), Tensor):
                self.operands.setdefault(id(x), (x, x.inplace_version, x.stop_gradient))
        if logits is None:
            _set_class(logits := Logits(), LazyLogits)
        else:
            node.handed_on, logits._node.logits = logits._node.handed_on, lambda: None
        logits._node, logits._product, node.logits = node, self, weakref.ref(logits)
        self.nodes.append(node)
        return logits

    def absorb(self, other: "Product") -> None:
        for node in other.nodes:
            if (logits := node.logits()) is not None:
                logits._product = self
        self.nodes += other.nodes
        self.operands = other.operands | self.operands
        self.weights += other.weights
        self.fused, self.group = self.fused or other.fused, self.group or other.group
        other.nodes, other.operands, other.weights = [], {}, []

    def note_loss(self, loss: Tensor) -> None:
        self.fused = True
        if not loss.stop_gradient:
            loss.register_hook(hook := lambda gradient: None)
            self.losses.append(weakref.ref(hook))

    @property
    def is_held(self) -> bool:
        """Whether anything holds lazy logits of it, other than those that are being handed on."""
        return any(node.logits() is not None and not node.handed_on for node in self.nodes)

    def may_alias(self, logits: Logits) -> bool:
        """Whether other logits in use could be this very tensor, as `z` and `z.detach()` are."""
        others = [x for node in self.nodes if (x := node.logits()) is not None and x is not logits]
        return any(x.shape == logits.shape for x in others)

    def before_write(self, target: Tensor) -> None:
        """Make the logits now, if they are in use and depend on what `target` holds."""
        in_use = any(node.logits() is not None for node in self.nodes)
        if in_use and any(sites.shares_memory(x, target) for x, _, _ in self.operands.values()):
            self.make("the model applies an in-place change to the inputs that lead to them")

    def sample_weights(self) -> list[Tensor]:
        """An optimizer's step leaves no mark on a weight, so a few of its values must tell."""
        parameters = [x for x, _, _ in self.operands.values() if is_eager_parameter(x)]
        with suspended(), paddle.no_grad():
            return [
                x[tuple(slice(None, None, n // 16 + 1) for n in x.shape)].contiguous().clone()
                for x in {id(x): x for x in (*self.weights, *parameters)}.values()
                if not x.stop_gradient
            ]

    def check_weights(self, user: str) -> None:
        """For logits that have been outside of any call, where no write is seen."""
        if self.samples and self.nodes:
            arrays = to_host_together([*self.samples, *self.sample_weights()])
            values = [array.tobytes() for array in arrays]
            if values[: len(self.samples)] != values[len(self.samples) :]:
                self.problem = "after their weights had changed"
            self.check(f"{user} needs them")

    def check(self, cause: str) -> None:
        if any(x.inplace_version != version for x, version, _ in self.operands.values()):
            self.problem = "after their hidden states, weight or bias had been changed in place"
        if self.problem:
            raise UnfusableError(f"paddle_tp.patch deferred logits, and {cause} {self.problem}.")

    def make(self, cause: str) -> None:
        self.check(cause)
        if self.call is None:
            self.check_weights("the caller")
        while self.nodes and self.group is not None and self.call is not None:
            agree(self.call, self.group, self, cause)
        self.replay(cause)

    def replay(self, cause: str) -> None:
        if not self.nodes:
            return
        self.report.note_made(cause, self.fused)
        uses: dict[Node, int] = {}  # how many of the later nodes that are needed take each
        for node in reversed(self.nodes):
            if node in uses or node.communicates or node.logits() is not None:
                uses.setdefault(node, 0)
                uses.update({parent: uses.get(parent, 0) + 1 for parent in node.parents()})
        switched = [x for x, _, frozen in self.operands.values() if x.stop_gradient != frozen]
        nodes, self.nodes, self.operands, self.weights = self.nodes, [], {}, []
        self.problem = "after making them had failed"
        reals: dict[Node, Tensor] = {}
        with suspended(), sites.gradients_switched(switched):
            for node in filter(uses.__contains__, nodes):
                function, args, kwargs, modes = node.call
                args, kwargs = map_leaves((args, kwargs), Node, reals.__getitem__)
                with modes():
                    reals[node] = function(*args, **kwargs)
                if (logits := node.logits()) is not None:
                    _set_class(logits, Logits)
                    sites.become(logits, reals[node])
                for parent in set(node.parents()):
                    uses[parent] -= 1
                    if not uses[parent]:
                        del reals[parent]
                node.factors = node.call = None
        self.problem = None


def agree(call: Call, group: Group, wanted: Product | None, cause: str = "") -> bool:
    """All ranks make the earliest product that any of them wants. False if none wants one.

    Making sharded logits may take a gather, and decides which loss runs. A rank that logs or keeps
    them must not do so alone, so each comes here before it makes them, fuses them or returns.
    """
    with suspended(), Agreement(group, "the lazy logits of patch", skippable=True) as agreement:
        agreement.tell(-1 if wanted is None else call.products.index(wanted))
    if not (indices := [told[0] for told in agreement.told if told[0] >= 0]):
        return False
    product = call.products[min(indices)]
    product.replay(cause if product is wanted else "another rank needs them")
    return True


def settle(call: Call) -> None:
    """Before the call returns, join the other ranks in making what they still want."""
    for ranks in sorted({tuple(x.group.ranks) for x in call.products if x.group is not None}):
        shared = [x for x in call.products if x.group and tuple(x.group.ranks) == ranks]
        while any(x.nodes for x in shared) and agree(call, shared[0].group, None):
            pass


def stay_lazy(logits: Logits) -> bool:
    """Ask this last before a fused loss. False if another rank has had these logits made."""
    product = logits._product
    while product.nodes and product.group is not None and product.call is not None:
        if not agree(product.call, product.group, None):
            break
    return is_lazy(logits)


def defer(
    call: Call,
    factors: Factors,
    make: Callable[[], Tensor] | None = None,
    operands: Sequence[Any] = (),
    *,
    shared: bool = True,
) -> Logits:
    """Lazy logits, which `make()` would compute from `operands`.

    `shared` says that all ranks of the factors' group are known to be here.
    """
    call.add(product := Product(call, factors, factors.group if shared else None))
    node = Node(factors, make or factors.multiplied, (), {})
    node.communicates = factors.group is not None
    return product.record(node, operands)


def derive(
    factors: Factors,
    function: Function,
    args: Any,
    kwargs: Any,
    in_place: bool = False,
    **flags: bool,
) -> Logits:
    """The lazy result of `function(*args, **kwargs)`, of whose arguments some are lazy logits."""
    first, *others = lazy_logits((args, kwargs))
    for other in others:
        if other._product is not first._product:
            first._product.absorb(other._product)
    operands: list[Tensor] = []
    kwargs = {key: _copied(x, operands) for key, x in kwargs.items()}
    node = Node(factors, function, _copied(args, operands), kwargs)
    vars(node).update(flags)
    return first._product.record(node, operands, first if in_place else None)


def _copied(x: Any, operands: list[Any]) -> Any:
    """An argument for the record. The caller may go on to change its lists and arrays."""
    if is_lazy(x):
        return x._node
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(_copied(item, operands) for item in x)
    operands += [x.start, x.stop, x.step] if isinstance(x, slice) else [x]
    return x.copy() if isinstance(x, np.ndarray) else x


def is_lazy(value: object) -> bool:
    return type(value) is LazyLogits


def lazy_logits(value: Any) -> list[Logits]:
    return list(leaves(value, is_lazy))


def make_real(value: Any, use: str) -> Any:
    """`value`, in which all lazy logits have become real."""
    for logits in lazy_logits(value):
        logits._product.make(f"the model applies {use} to them")
    return value


def with_real_logits(use: str, function: Function, args: Any, kwargs: Any) -> Any:
    make_real((args, kwargs), use)
    with suspended():
        return function(*args, **kwargs)


def factors_of(value: Any) -> Factors | None:
    """None unless these are lazy logits."""
    if not is_lazy(value) or not value._node.is_logits:
        return None
    product = value._product
    product.check("the model needs them")
    if any(x.stop_gradient != frozen for x, _, frozen in product.operands.values()):
        product.make("the model applies a change of stop_gradient to the inputs that lead to them")
        return None
    return value._node.factors


def apply(name: str, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`, where some arguments may be lazy logits."""
    if not (found := _among(args) + _among(kwargs.values())):
        return function(*args, **kwargs)
    if name in RULES and all(map(factors_of, found)) and all(map(is_lazy, found)):
        in_place = sites.written_argument(name) is not None
        with suspended():
            factors = _by_rule(name, function, args, kwargs, len(found), in_place)
        old = found[0]._node.factors
        if factors is not None and not (in_place and found[0]._product.may_alias(found[0])):
            same = (factors.shape, factors.dtype) == (old.shape, old.dtype)
            if same and name in ("astype", "float"):
                return found[0]
            # Under `no_grad`, only Paddle can tell whether such a result keeps its gradient.
            aliased = in_place or name == "to" or (same and name in MAY_ALIAS)
            if not aliased or paddle.is_grad_enabled() or found[0].stop_gradient:
                return derive(factors, function, args, kwargs, in_place)
    return with_real_logits(name, function, args, kwargs)


def _among(values: Iterable[Any]) -> list[Logits]:
    """`lazy_logits` for the arguments of a kernel, at less cost, since every op asks."""
    found = []
    for x in values:
        if type(x) is LazyLogits:
            found.append(x)
        elif type(x) is list or type(x) is tuple:
            found += _among(x)
    return found


def _by_rule(
    name: str, function: Function, args: Sequence[Any], kwargs: Any, count: int, in_place: bool
) -> Factors | None:
    given = {key: x for key, x in kwargs.items() if key != "name" and x is not None}
    if not args and is_lazy(given.get("x")):
        args, kwargs = [given.pop("x")], given
    if name in COMMUTATIVE and len(args) == 2 and not is_lazy(args[0]):
        args = args[::-1]
    if not args or not is_lazy(args[0]) or count != sum(map(is_lazy, args[:2])):
        return None

    def again(x: Tensor) -> Tensor:
        return function(x.clone() if in_place else x, *args[1:], **kwargs)

    first, *rest = (x._node.factors if is_lazy(x) else x for x in args)
    try:
        bound = inspect.signature(RULES[name]).bind(first, again, *rest, **given)
    except TypeError:  # an argument that the rule does not know
        return None
    return RULES[name](*bound.args, **bound.kwargs)
