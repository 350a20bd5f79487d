"""Which of Paddle's functions are intercepted during a patched call, and by what."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_tp._paddle import sites
from paddle_tp._paddle.modes import dtype_name, in_static_graph
from paddle_tp._paddle.tensors import INTEGERS
from paddle_tp.fuse import criteria, deferred, fleet_head, losses, products
from paddle_tp.fuse.call import Call
from paddle_tp.fuse.edits import Edits
from paddle_tp.fuse.interception import current, inside, installed, suspended

Function = Callable[..., Any]
_MARK = "_paddle_tp_intercepts"


@dataclass
class InterceptedCall(Call):
    """Until it defers a matmul, a call watches only for heads and losses, which costs little."""

    _installed: ExitStack = field(default_factory=ExitStack)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._installed, inside(self):
            self._install()
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """`to_static` must find Paddle's own functions, or it would translate ours."""
        self._installed.close()
        try:
            yield
        finally:
            self._install()

    def watch_everything(self) -> None:
        if not self.has_deferred:
            self.has_deferred = True
            self._installed.enter_context(installed("everything", _watch_everything))

    def _install(self) -> None:
        self._installed.enter_context(installed("heads", _watch_heads_and_losses))
        if self.has_deferred:
            self._installed.enter_context(installed("everything", _watch_everything))


def _watch_heads_and_losses(edits: Edits) -> None:
    table: list[tuple[tuple[sites.Site, ...], Function]] = [
        (sites.MATMULS, products.matmul),
        (sites.LINEARS, products.linear),
        (sites.PARALLEL_COPY, products.parallel_copy),
        (sites.PARALLEL_GATHER, products.parallel_gather),
        (sites.CROSS_ENTROPY, losses.cross_entropy_kernel),
        (sites.PARALLEL_CROSS_ENTROPY, losses.parallel_cross_entropy),
        (((paddle.nn.functional, "cross_entropy"),), losses.smoothed_cross_entropy),
        (sites.RECOMPUTE_WITHOUT_PYLAYER, _recompute),
        (sites.STATIC_CALL, _static_call),
    ]
    places = [(owner, name, handler) for group, handler in table for owner, name in group]
    for owner, name, handler in (*places, *criteria.sites(), *fleet_head.sites()):
        if stock := vars(owner).get(name):  # not every release has every one
            edits.set(owner, name, _intercepting(stock, handler))
    edits.set(PyLayer, "apply", classmethod(_pylayer))
    show_factors_to_data_parallel(edits)


def _watch_everything(edits: Edits) -> None:
    for module in (sites.KERNELS, paddle, paddle.tensor, paddle.nn.functional):
        kernels = [item for item in vars(module).items() if inspect.isbuiltin(item[1])]
        edits.set_all(module, {name: _honouring(name, stock) for name, stock in kernels})
    for name in deferred.OPERATORS:
        stock = vars(Tensor).get(name)
        if stock is not None and not hasattr(stock, _MARK):
            edits.set(Tensor, name, _honouring(name, stock))
    for owner, name in sites.WRITING_METHODS:
        if stock := vars(owner).get(name):
            edits.set(owner, name, _honouring(name, stock))
    data = inspect.getattr_static(Tensor, "data")
    edits.set(Tensor, "data", property(data.__get__, _honouring("data", data.__set__)))


@functools.lru_cache(maxsize=256)
def _intercepting(stock: Function, handler: Function) -> Function:
    @functools.wraps(stock)
    def intercept(*args: Any, **kwargs: Any) -> Any:
        call = current()
        if call is None or in_static_graph():
            return deferred.apply("a function in another thread or a PyLayer", stock, args, kwargs)
        return handler(call, stock, *args, **kwargs)

    vars(intercept)[_MARK] = True
    return intercept


@functools.lru_cache(maxsize=8192)
def _honouring(name: str, stock: Function) -> Function:
    """`stock`, for arguments among which there may be stand-ins."""
    if (position := sites.written_argument(name)) is None:
        return lambda *args, **kwargs: deferred.apply(name, stock, args, kwargs)

    def write(*args: Any, **kwargs: Any) -> Any:
        call, target = current(), args[position] if position < len(args) else None
        if call is not None and issubclass(type(target), Tensor):
            for reference in call.products:
                if (logits := reference()) is not None:
                    logits.before_write(target)
        return deferred.apply(name, stock, args, kwargs)

    return write


def _static_call(call: InterceptedCall, stock: Function, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = deferred.substitute((args, kwargs), lambda z: z.made("a static graph"))
    with call.paused(), suspended():
        return stock(*args, **kwargs)


def _pylayer(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """A PyLayer would give a stand-in no gradient, and must not return one."""
    stock, call = super(PyLayer, cls).apply, current()
    if call is not None and call.has_deferred:
        if sites.is_recompute(cls) and _is_a_loss(args):
            function, args, kwargs = sites.recomputed(cls.forward, None, *args, **kwargs)
            return function(*args, **kwargs)
        if sites.is_stage_3_release(cls):
            return _release(call, stock, args, kwargs)
    return deferred.with_real_logits(cls.__name__, stock, args, kwargs)


def _recompute(call: Call, stock: Function, *args: Any, **kwargs: Any) -> Any:
    if not _is_a_loss((*args, *kwargs.values())):
        return deferred.with_real_logits("recompute", stock, args, kwargs)
    function, args, kwargs = sites.recomputed(stock, *args, **kwargs)
    return function(*args, **kwargs)


def _is_a_loss(args: tuple[Any, ...]) -> bool:
    """Whether `recompute` got logits and labels. A fused loss saves nothing worth recomputing."""
    return any(map(deferred.factors_of, deferred.stand_ins(args))) and any(
        isinstance(x, Tensor) and dtype_name(x) in INTEGERS for x in args
    )


def _release(call: Call, stock: Function, outputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Sharding stage 3 frees a head's weight as soon as the head returns.

    So a copy of the weight goes through the release in place of the logits. Its gradient comes
    back the same way, which makes stage 3 prepare the weight for it.
    """
    z = deferred.factors_of(outputs[0]) if len(outputs) == 1 else None
    with suspended():
        if z is None or not z.is_product:
            return stock(*deferred.substitute(outputs, _real_unless_taken), **kwargs)
        hidden, weight, *bias = stock(z.hidden, *(x.clone() for x in z.tensors[1:]), **kwargs)
    kept = replace(z, hidden=hidden, weight=weight, bias=bias[0] if bias else None)
    return products.stand_in(call, kept, None)


def _real_unless_taken(logits: deferred.DeferredLogits) -> Tensor | None:
    unmade = logits.is_taken and deferred.factors_of(logits) is not None
    return None if unmade else logits.made("sharding stage 3")


def show_factors_to_data_parallel(edits: Edits) -> None:
    """`DataParallel` takes a parameter for unused unless the model's output was made from it."""

    def traces(logits: deferred.DeferredLogits) -> Any:
        if (z := deferred.factors_of(logits)) is None:
            return logits.made("DataParallel")
        return [x[:1] for x in z.tensors if not x.stop_gradient]

    for owner, name in sites.OUTPUT_SEARCH:
        stock = getattr(owner, name)
        edits.set(owner, name, lambda self, x, f=stock: f(self, deferred.substitute(x, traces)))
