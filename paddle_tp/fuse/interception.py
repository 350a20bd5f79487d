"""A call under interception: which of the table's rows are in force, and what takes their place.

Modules and classes are the whole process's, so every thread meets the replacements while any call
runs. Each looks at a context variable, and hands the calls of other threads on to the original.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any

from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_tp._overrides import table
from paddle_tp._overrides.rows import Row, around
from paddle_tp._paddle import sites
from paddle_tp._paddle.modes import dtype_name, entry_point, in_static_graph
from paddle_tp._paddle.tensors import INTEGERS
from paddle_tp._tree import leaves, map_leaves
from paddle_tp._undo import UndoLog
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.comm.unchecked import is_unchecked
from paddle_tp.compat import matmul
from paddle_tp.fuse import criteria, lazy, losses, outputs, products
from paddle_tp.fuse.call import Call, current, setting, suspended
from paddle_tp.fuse.lazy import Function, Logits


class InterceptedCall(Call):
    """Until it defers a matmul, a call watches only for heads and losses, which costs little."""

    @entry_point
    def run(
        self,
        function: Callable[[], Any],
        inputs: Any = (),
        *,
        hand_on: bool = False,
        predicting: bool = False,
    ) -> Any:
        """`function()`, with heads deferred and their losses fused. Inside a call, it joins that.

        With `hand_on`, lazy logits stay in the result, for a later call that has them in `inputs`.
        """
        if current.get() is not None:
            return function()
        with self._running(), setting(current, self), setting(matmul.head, products.defer_head):
            for logits in lazy.lazy_logits(inputs):
                if (product := logits._product) not in self.products:
                    if not is_unchecked():
                        product.check_weights("a loss")
                    for node in product.nodes:  # all of them are the caller's
                        node.handed_on = True
                    self.add(product)
            box = [function()]
            if self.products:
                outputs.finish(self, box, hand_on, predicting)
            made_after_loss = any(x.fused and not x.nodes for x in self.products)
        if made_after_loss:
            table.KEPT_LOGITS.replace(around(lazy.partial_gradients))
        return box[0]

    def add(self, product: lazy.Product) -> None:
        """From the first lazy logits on, any op may meet some."""
        if not self.products:
            self.overrides.enter_context(table.ALL_KERNELS.during(_watch_everything))
        product.call = self
        super().add(product)

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with self.overrides:
                self._install()
                yield
        except BaseException:
            for product in self.products:
                product.fused = False
                if product.nodes and not any(node.handed_on for node in product.nodes):
                    product.problem = "after the call that they come from had failed"
            raise
        finally:
            for product in self.products:
                product.call = None
            self.products, self.copied = [], None

    def _install(self) -> None:
        for row, handlers in _HANDLERS.items():
            if row is not table.FLEET_HEADS or tensor_parallel_group() is not None:
                install = functools.partial(_intercept, row, handlers)
                self.overrides.enter_context(row.during(install))
        if self.products:
            self.overrides.enter_context(table.ALL_KERNELS.during(_watch_everything))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """`to_static` must find Paddle's own functions, or it would translate ours."""
        self.overrides.close()
        try:
            yield
        finally:
            self._install()


def _intercept(row: Row, handlers: Mapping[str, Function], log: UndoLog) -> None:
    """Of a library that has not been imported, no code can run."""
    for module in {target.partition(":")[0] for target in row.targets} & sys.modules.keys():
        for owner, name in row.sites(module):
            handler = handlers.get(f"{owner.__name__}.{name}") or handlers[name]
            if owner is PyLayer:
                log.set(owner, name, classmethod(handler))
            else:
                log.set(owner, name, _intercepting(getattr(owner, name), handler))


@functools.lru_cache(maxsize=256)
def _intercepting(stock: Function, handler: Function) -> Function:
    @functools.wraps(stock)
    def intercept(*args: Any, **kwargs: Any) -> Any:
        if (call := current.get()) is None or in_static_graph():
            return lazy.apply("a function in another thread or a PyLayer", stock, args, kwargs)
        return handler(call, stock, *args, **kwargs)

    return intercept


def _watch_everything(log: UndoLog) -> None:
    table.ALL_KERNELS.sites()
    for module, stocks, ours in _kernels_by_module(len(sys.modules)):
        log.exchange(module, stocks, ours)
    for owner, name in sites.tensor_methods():
        log.set(owner, name, _taking_lazy_logits(name, vars(owner)[name]))
    data = inspect.getattr_static(Tensor, "data")
    log.set(Tensor, "data", property(data.__get__, _taking_lazy_logits("data", data.__set__)))
    log.set(*sites.tensor_check(), _is_instance(getattr(*sites.tensor_check())))


@functools.lru_cache(maxsize=1)
def _kernels_by_module(modules: int) -> list[tuple[ModuleType, dict[str, Any], dict[str, Any]]]:
    """Who holds a kernel under a name, and the replacements. New modules renew the search."""
    return [
        (module, stocks, {k: _taking_lazy_logits(x.__name__, x) for k, x in stocks.items()})
        for module, stocks in sites.kernel_holders()
    ]


@functools.lru_cache(maxsize=8192)
def _taking_lazy_logits(name: str, stock: Function) -> Function:
    if (position := sites.written_argument(name)) is None:
        return lambda *args, **kwargs: lazy.apply(name, stock, args, kwargs)

    def write(*args: Any, **kwargs: Any) -> Any:
        if (call := current.get()) is not None:
            for target in leaves(args[position : position + 1], Tensor):
                for product in call.products:
                    product.before_write(target)
        return lazy.apply(name, stock, args, kwargs)

    return write


def _is_instance(stock: Function) -> Function:
    return lambda cls, x: (lazy.is_lazy(x) and not in_static_graph()) or stock(x)


def _static_call(call: InterceptedCall, stock: Function, *args: Any, **kwargs: Any) -> Any:
    lazy.make_real((args, kwargs), "a static graph")
    with call.paused(), suspended():
        return stock(*args, **kwargs)


def _backward(call: Call, stock: Function, *args: Any, **kwargs: Any) -> Any:
    """A PyLayer's backward multiplies by a head's weight too, and must return real tensors."""
    return lazy.with_real_logits("a backward pass", stock, args, kwargs)


def _pylayer(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """A PyLayer would give lazy logits no gradient, and must not return any."""
    stock, call = super(PyLayer, cls).apply, current.get()
    if call is not None and criteria.is_fleet_token_losses(cls, args):
        return criteria.fleet_token_losses(call, args)
    if call is not None and call.products:
        if sites.is_recompute(cls) and _is_a_loss(args):
            function, args, kwargs = sites.recomputed(cls.forward, None, *args, **kwargs)
            return function(*args, **kwargs)
        if sites.is_stage_3_release(cls):
            return _release(call, stock, args, kwargs)
    return lazy.with_real_logits(cls.__name__, stock, args, kwargs)


def _recompute(call: Call, stock: Function, *args: Any, **kwargs: Any) -> Any:
    if not _is_a_loss((*args, *kwargs.values())):
        return lazy.with_real_logits("recompute", stock, args, kwargs)
    function, args, kwargs = sites.recomputed(stock, *args, **kwargs)
    return function(*args, **kwargs)


def _is_a_loss(args: tuple[Any, ...]) -> bool:
    """Whether `recompute` got logits and labels. A fused loss saves nothing worth recomputing."""
    return any(map(lazy.factors_of, lazy.lazy_logits(args))) and any(
        isinstance(x, Tensor) and dtype_name(x) in INTEGERS for x in args
    )


def _release(call: Call, stock: Function, results: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Sharding stage 3 frees a head's weight as soon as the head returns.

    So a copy of the weight goes through the release in place of the logits. Its gradient comes
    back the same way, which makes stage 3 prepare the weight for it.
    """
    z = lazy.factors_of(results[0]) if len(results) == 1 else None
    if z is None or not z.is_product:
        rest = map_leaves(
            results, lazy.is_lazy, lambda x: None if outputs.is_consumed(x, results) else x
        )
        return lazy.with_real_logits("sharding stage 3", stock, rest, kwargs)
    with suspended():
        hidden, weight, *bias = stock(z.hidden, *(x.clone() for x in z.tensors[1:]), **kwargs)
    kept = replace(z, hidden=hidden, weight=weight, bias=bias[0] if bias else None)
    return lazy.defer(call, kept, shared=results[0]._product.group is not None)


def find_tensors(stock: Function, wrapper: Any, output: Any) -> Any:
    """`DataParallel` takes a parameter for unused unless the model's output was made from it."""

    def traces(logits: Logits) -> Any:
        if (z := lazy.factors_of(logits)) is None:
            return lazy.make_real(logits, "DataParallel")
        return [x[:1] for x in z.tensors if not x.stop_gradient]

    return stock(wrapper, map_leaves(output, lazy.is_lazy, traces))


# Each handler gets the call, the original and its arguments. A key ends the target's name.
_HANDLERS: Mapping[Row, Mapping[str, Function]] = {
    table.HEADS_AND_LOSSES: {
        "matmul": products.matmul,
        "__matmul__": products.matmul,
        "linear": products.linear,
        "linear_v2": products.linear,
        "cross_entropy_with_softmax": losses.cross_entropy_kernel,
        "cross_entropy": losses.smoothed_cross_entropy,
    },
    table.GRAPH_BOUNDARIES: {
        "apply": _pylayer,
        "__call__": _static_call,
        "run_backward": _backward,
        "run_partial_grad": lambda call, *args: lazy.partial_gradients(*args),
        "_recompute_without_reentrant": _recompute,
    },
    table.UNUSED_PARAMETERS: {"_find_tensor": lambda call, *args: find_tensors(*args)},
    table.FLEET_HEADS: {
        "_c_identity": products.parallel_copy,
        "_c_concat": products.parallel_gather,
        "_c_softmax_with_cross_entropy": losses.parallel_cross_entropy,
    },
    table.CRITERIA: {
        "forward": criteria.nlp_criterion,
        "CriterionLayer.forward": criteria.formers_criterion,
        "sft_loss_forward": criteria.formers_token_loss,
        "ColumnParallelLinear.forward": criteria.fleet_head,
        "forward_impl": criteria.fleet_loss,
    },
}
