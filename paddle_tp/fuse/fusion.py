"""`patch(model)`: the methods through which a model's calls run under interception.

No Layer or Parameter is replaced. All state hangs on the model, so that a copy gets its own.
"""

import copy
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from types import MethodType, ModuleType
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet import meta_parallel

from paddle_tp._overrides import table
from paddle_tp._overrides.rows import around
from paddle_tp._paddle import sites, wrappers
from paddle_tp._paddle.modes import entry_point, has_data, in_static_graph
from paddle_tp._paddle.tensors import to_host
from paddle_tp._tree import leaves
from paddle_tp._undo import UndoLog, swapped
from paddle_tp.comm import random_streams, transport
from paddle_tp.comm.groups import tensor_parallel_group, world_group
from paddle_tp.comm.placement import placement_of
from paddle_tp.fuse import lazy
from paddle_tp.fuse.call import PatchOptions, Report, Step, current, setting
from paddle_tp.fuse.interception import InterceptedCall
from paddle_tp.fuse.lazy import Function, UnfusableError

_STATE, _OWN, _LOGS = "_paddle_tp_fusion", "_paddle_tp_wraps", "_paddle_tp_logs"
# The Trainer that is running, and whether it takes the model's output for its predictions.
_trainer: ContextVar[tuple[Any, bool]] = ContextVar("trainer", default=(None, False))


class Fusion:
    """One patched model."""

    def __init__(self, model: Any) -> None:
        self.model, self.options, self.report = model, PatchOptions(), Report(type(model).__name__)
        self.log = UndoLog()  # of the changes to the model
        self.trainers = UndoLog(copied=False)  # of the changes to Trainers and their class
        self.built = _built_vocabularies(model)
        self.holds_head = not wrappers.is_pipe(model) or wrappers.is_last_stage(model)
        self.step: Step | None = None
        self.is_default = False  # a later `patch` may take it over
        self.is_off = False
        self.untried: set[bool] = set()  # the modes whose first call may fall back to the stock one
        self.joins_nodes = False  # those of the head and the loss, in an overlapped schedule

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, trainers=UndoLog(copied=False))
        self.set_options(self.options)

    def set_options(self, options: PatchOptions) -> None:
        self.options = options
        self.trainers.undo()
        if options.metrics or options.eval_logits is not True:
            self.trainers.on_undo((stack := ExitStack()).close)
            stack.enter_context(table.TRAINER_STEPS.during(_watch_trainers))

    @property
    def training(self) -> bool:
        """PaddleFormers builds PaddleFleet's models as copies whose methods are bound to a hidden
        original. `eval()` then reaches their layers, but not their own flag."""
        model = self.model
        if getattr(vars(model).get("eval"), "__self__", model) is model:
            return bool(model.training)
        return any(layer.training for layer in model.children())

    def applies(self) -> bool:
        wanted = self.options.eval_logits is not True or self.training
        return wanted and not in_static_graph()

    @entry_point
    def run(
        self,
        function: Function,
        args: Any,
        kwargs: Any,
        is_loss: bool = False,
        hand_on: bool = False,
    ) -> Any:
        """`function` as one intercepted call. `is_loss` says that it should fuse a loss."""
        if current.get() is not None:
            return function(*args, **kwargs)
        if self.is_off:
            return lazy.with_real_logits("its loss", function, args, kwargs)
        training, predicting, report = self.training, self.meet_trainer(), self.report
        vocabularies = frozenset(self.built | _configured_vocabularies(self.model))
        call = InterceptedCall(self.options, report, vocabularies, training, self.step)
        rewind = _snapshot(self.model, report, args, kwargs) if training in self.untried else None
        report.cause = report.cause if is_loss else None
        inputs = args if is_loss else ()
        try:
            result = call.run(
                lambda: function(*args, **kwargs), inputs, hand_on=hand_on, predicting=predicting
            )
        except Exception as error:
            # Only an error of the code, and none of the data, comes on all ranks alike.
            named = _named(error)
            if rewind is None or not isinstance(named, TypeError | AttributeError | AssertionError):
                raise named  # noqa: B904 - it keeps its own cause
            problem = f"{type(error).__name__}: {_first_line(error)}"
        else:
            if not hand_on:
                self.untried.discard(training)
            if is_loss and not report.fused:
                report.warn("no head's result reached Paddle's cross entropy to be fused")
            return result
        rewind()
        with swapped(self, is_off=True):  # an error of the model's own recurs here
            result = lazy.with_real_logits("its loss", function, args, kwargs)
        self.is_off, report.warning = True, None
        report.warn(f"the patch is off, since a step failed with it ({problem})")
        return result

    def meet_trainer(self) -> bool:
        """Join the log of the Trainer that is running. True if that wants predictions."""
        trainer, predicting = _trainer.get()
        predicting = predicting and not self.training and not wrappers.is_pipe(self.model)
        if predicting and self.options.eval_logits is False:
            raise ValueError(
                "The Trainer wants predictions, for compute_metrics or predict, but with "
                'eval_logits=False the patched model returns none. Use eval_logits="ids" or True.'
            )
        logs = trainer is not None and self.options.metrics and not self.report.quiet
        if logs and _LOGS not in vars(trainer):
            self.trainers.set(trainer, _LOGS, True)
            self.trainers.set(trainer, "log", functools.partial(_log, trainer.log, self.report))
        return predicting


def _named(error: Exception) -> Exception:
    if lazy.TYPE_NAME not in str(error) or isinstance(error, UnfusableError):
        return error
    named = UnfusableError(
        "paddle_tp.patch cannot make the real logits for a compiled function that it does not "
        f"see being called: {_first_line(error)}. Call it as an attribute of `paddle`, or undo "
        "the patch."
    )
    named.__cause__ = error
    return named


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(" (at /")[0].rstrip(". ")


def _snapshot(model: Any, report: Report, args: Any, kwargs: Any) -> Callable[[], None]:
    """A function that takes back what a call does to random states, layers, buffers and inputs."""
    restore_streams = random_streams.snapshot()
    tables = [vars(each) for each in (report, *model.sublayers(include_self=True))]
    inner = [x for each in tables for x in each.values()] + [*args, *kwargs.values()]
    tables += [x for x in inner if type(x) in (list, dict, OrderedDict)]
    contents = [(each, copy.copy(each)) for each in tables]
    tensors = [*model.buffers(), *leaves((args, kwargs), Tensor)]
    values = [(x, x.clone()) for x in tensors if x.stop_gradient and has_data(x)]

    def restore() -> None:
        restore_streams()
        for container, before in contents:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)
        for x, value in values:
            paddle.assign(value, x)

    return restore


def _watch_trainers(log: UndoLog) -> None:
    def run(stock: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        only_loss = True
        if stock.__name__ == "prediction_step":
            only_loss = args[2] if len(args) > 2 else kwargs["prediction_loss_only"]
        generates = getattr(trainer, "do_generation", False) or getattr(
            getattr(trainer, "args", None), "predict_with_generate", False
        )
        with setting(_trainer, (trainer, not (only_loss or generates))):
            return stock(trainer, *args, **kwargs)

    def watch(module: ModuleType) -> None:
        for owner, name in table.TRAINER_STEPS.sites(module.__name__):
            if hasattr(owner, name):
                log.set(owner, name, around(run)(getattr(owner, name)))

    table.TRAINER_STEPS.on_import(watch, log)


def _log(stock: Function, report: Report, logs: dict[str, Any], **others: Any) -> Any:
    """Adds the means over all ranks' tokens since the last entry of the same kind.

    Ranks that share tokens count them several times, which leaves the means as they are.
    """
    key = "loss" if "loss" in logs else next((k for k in logs if k.endswith("_loss")), "train_loss")
    if key != "train_loss":  # that is the summary at the end of training
        sums = report.totals.pop(key == "loss", paddle.zeros([3], "float64"))
        if (everyone := world_group()) is not None:
            sums = transport.start_all_reduce(sums, everyone).wait()
        right, entropy, tokens = to_host(sums).tolist()
        if tokens:
            prefix = key.removesuffix("loss")
            logs[f"{prefix}token_accuracy"] = right / tokens
            logs[f"{prefix}token_entropy"] = entropy / tokens
    return stock(logs, **others)


def _configured_vocabularies(model: Any) -> set[int]:
    def read(config: Any, name: str) -> Any:
        return config.get(name) if isinstance(config, dict) else getattr(config, name, None)

    config = getattr(model, "config", None)
    configs = [config, read(config, "text_config"), read(config, "llm_config")]
    return _sizes(read(each, "vocab_size") for each in configs)


def _built_vocabularies(model: Any) -> set[int]:
    """The sizes that may be a vocabulary's, by the model's layers. A wrong guess costs little.

    A config names the vocabulary, which leaves only a padded one to be found. Without one, it may
    be that of any embedding, or the wider side of the last weight, as on a pipeline's last stage.
    """
    layers = model.sublayers(include_self=True)
    rows = _sizes(map(wrappers.embedding_rows, layers))
    named = _sizes(vars(layer).get("vocab_size") for layer in layers)
    if configured := _configured_vocabularies(model):
        return named | {size for size in rows if size == max(rows | configured)}
    last = [_dense_shape(each) for each in model.parameters() if each.ndim == 2][-1:]
    return named | (rows - set(map(min, last))) | set(map(max, last))


def _dense_shape(weight: Tensor) -> list[int]:
    if (placement := placement_of(weight)) is not None:
        return list(placement.dense_shape)
    shape, group = list(weight.shape), tensor_parallel_group()
    if group is not None and weight.is_distributed:
        shape[getattr(weight, "split_axis", shape.index(max(shape)))] *= group.nranks
    return shape


def _sizes(values: Any) -> set[int]:
    return {value for value in values if isinstance(value, int) and value > 1}


def fusion_of(model: Any) -> Fusion | None:
    return vars(wrappers.unwrap(model, adapters=True)).get(_STATE)


def fuse(outermost: Any, options: PatchOptions, log: UndoLog) -> Fusion:
    *around_it, model = wrappers.wrapper_chain(outermost, adapters=True)
    name = type(model).__name__
    if (fusion := fusion_of(model)) is not None:
        if not fusion.is_default:
            raise ValueError(f"This {name} is patched already. Call undo() on that patch first.")
        log.set(fusion, "is_default", False)
        log.on_undo(fusion.set_options, fusion.options)
        fusion.set_options(options)
        return fusion
    if sites.is_static_function(vars(model).get("forward")):
        raise ValueError(f"The forward of this {name} has been replaced by to_static.")
    fusion, is_pipe, before = Fusion(model), wrappers.is_pipe(model), model.forward
    if not (fusion.built or _configured_vocabularies(model) or is_pipe):
        raise TypeError(
            f"patch found no vocabulary in {name}: it has no config.vocab_size, no embedding "
            "and no weight matrix."
        )
    with fusion.log.atomic():
        fusion.log.set(model, _STATE, fusion)
        _wrap(fusion, "__getstate__", _state)
        _wrap(fusion, "forward", _run_stage if is_pipe else _run_whole)
        if not is_pipe:
            # The model's own hooks, and a `forward` that replaces ours later, must see the logits
            # too. `Layer.__call__` enters through this method only if the layer has a hook.
            _wrap(fusion, sites.call_with_hooks(), _run_whole)
            model.register_forward_pre_hook(_do_nothing)
            fusion.log.on_undo(sites.remove_pre_hook, model, _do_nothing)
        elif fusion.holds_head:
            _fuse_losses(fusion)
        fusion.set_options(options)
    _repoint(around_it, before, model.forward)
    log.on_undo(unfuse, outermost)
    return fusion


def unfuse(outermost: Any) -> None:
    *around_it, model = wrappers.wrapper_chain(outermost, adapters=True)
    fusion, before = vars(model)[_STATE], model.forward
    fusion.trainers.undo()
    fusion.log.undo()
    _repoint(around_it, before, model.forward)


def _repoint(wrappers: list[Any], old: Function, new: Function) -> None:
    for wrapper in wrappers:  # LoRA keeps the bound method that it found
        if vars(wrapper).get("forward") == old:
            vars(wrapper)["forward"] = new


def _do_nothing(layer: Any, inputs: Any) -> None:
    return None


def _wrap(fusion: Fusion, name: str, run: Function) -> None:
    names = vars(fusion.model)
    names[name] = _method(fusion.model, name, run, names.get(name))
    fusion.log.on_undo(_unwrap, fusion.model, name)


def _unwrap(model: Any, name: str) -> None:
    """What someone has put in our place since stays. Ours then hands its calls on."""
    if (recipe := _recipe(vars(model).get(name))) is not None:
        vars(model)[name] = recipe[-1]
        if recipe[-1] is None:
            del vars(model)[name]


def _recipe(value: Any) -> tuple[Any, ...] | None:
    """The arguments of `_method`, if it made this. `functools.wraps` copies them to others."""
    function = value.__func__ if type(value) is MethodType else None
    is_ours = getattr(function, "__globals__", None) is globals()
    return getattr(function, _OWN) if is_ours else None


def _method(model: Any, name: str, run: Function, own: Any) -> MethodType:
    """The model's method of this name, or else `own`, through `run` whenever the patch applies."""
    unbound = getattr(own, "__func__", None) if getattr(own, "__self__", None) is model else None
    loose = None if unbound else own

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        fusion = vars(self).get(_STATE)  # None in a wrapper that kept this method past undo()
        stock = loose or MethodType(unbound or getattr(type(self), name), self)
        if fusion is None or not (run is _state or fusion.applies()):
            return stock(*args, **kwargs)
        return run(fusion, stock, args, kwargs)

    original = unbound or getattr(type(model), name)
    functools.update_wrapper(method, original)
    vars(method)["__signature__"] = inspect.signature(original)  # for `jit.save` and the Trainer
    vars(method)[_OWN] = name, run, own
    return MethodType(method, model)


class _Recipe(functools.partial):
    """One of our methods in a model's state. Pickle would store only its name."""

    def __reduce__(self) -> Any:
        return _method, (self.func.__self__, *vars(self.func)[_OWN])  # type: ignore[attr-defined]


def _state(fusion: Fusion, stock: Function, args: Any, kwargs: Any) -> Any:
    if not isinstance(state := stock(), dict):
        return state
    return {key: _Recipe(value) if _recipe(value) else value for key, value in state.items()}


@entry_point
def _run_whole(fusion: Fusion, function: Function, args: Any, kwargs: Any) -> Any:
    return fusion.run(function, args, kwargs)


# A pipeline's schedule calls the last stage and then its loss, with lazy logits in between.


def _fuse_losses(fusion: Fusion) -> None:
    model, log = fusion.model, fusion.log
    if hasattr(model, "get_schedule_chunk"):
        _wrap(fusion, "get_schedule_chunk", _schedule_chunk)
    losses = wrappers.pipeline_losses(model)
    for index, loss in enumerate(losses):
        if isinstance(loss, paddle.nn.Layer):
            forward = vars(loss).get("forward") or functools.partial(_of_class, loss, "forward")
            log.set(loss, "forward", functools.partial(_run_loss, model, forward))
            if hasattr(type(loss), "build_schedule_node"):
                log.set(loss, "build_schedule_node", functools.partial(_loss_node, model, loss))
        elif loss is not None:
            losses[index] = functools.partial(_run_loss, model, loss)
            log.on_undo(list.__setitem__, losses, index, loss)


def _of_class(layer: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Looked up in each call, since a criterion's adapter is on its class only while one runs."""
    return getattr(type(layer), name)(layer, *args, **kwargs)


def _reaches_loss(fusion: Fusion, chunk: int | None) -> bool:
    fusion.meet_trainer()  # every stage takes part in the log's all-reduce
    ends = fusion.holds_head and wrappers.is_last_chunk(fusion.model, chunk)
    return ends and any(loss is not None for loss in wrappers.pipeline_losses(fusion.model))


@entry_point
def _run_stage(fusion: Fusion, function: Function, args: Any, kwargs: Any) -> Any:
    if _reaches_loss(fusion, args[1] if len(args) > 1 else kwargs.get("chunk_id")):
        return fusion.run(function, args, kwargs, hand_on=True)
    return function(*args, **kwargs)


@entry_point
def _run_loss(model: Any, loss: Function, *args: Any, **kwargs: Any) -> Any:
    if (fusion := vars(model).get(_STATE)) is None or not fusion.applies():
        return loss(*lazy.make_real(args, "its loss"), **kwargs)
    return fusion.run(loss, args, kwargs, is_loss=True)


def _schedule_chunk(fusion: Fusion, stock: Function, args: Any, kwargs: Any) -> Any:
    """A schedule that overlaps forward and backward runs each layer as a node with its own graph.

    It cuts the graph at the logits, which would make them real. So the nodes of the head and the
    loss share one graph, and the loss's backward pass runs through both.
    """
    chunk = stock(*args, **kwargs)
    if _reaches_loss(fusion, args[0] if args else kwargs["chunk_id"]):
        losses = wrappers.pipeline_losses(fusion.model)
        nodes = [chunk.nodes[-1], *(_of_class(x, "build_schedule_node") for x in losses)]
        fusion.joins_nodes = all(type(node) is meta_parallel.ScheduleNode for node in nodes)
        if fusion.joins_nodes:
            run = functools.partial(fusion.run, nodes[0].fwd_func, hand_on=True)
            chunk.nodes[-1] = _HeadNode(run, nodes[0].name)
    return chunk


def _loss_node(model: Any, loss: Any) -> Any:
    node, fusion = _of_class(loss, "build_schedule_node"), vars(model).get(_STATE)
    is_joined = fusion is not None and fusion.applies() and fusion.joins_nodes
    return _LossNode(node.fwd_func, node.name) if is_joined else node


class _HeadNode(meta_parallel.ScheduleNode):
    def forward(self, inputs: Any = (), **kwargs: Any) -> Any:
        self.inputs = sites.detached_for_schedule(inputs)
        return self.fwd_func([self.inputs], kwargs)

    def backward(self, output_grad: Any = None, scaler: Any = None) -> tuple[Any, ...]:
        inputs, self.inputs = meta_parallel.dict_to_tuple_helper(self.inputs), None
        inputs = inputs if isinstance(inputs, tuple | list) else [inputs]
        return tuple(None if x is None else x.grad for x in inputs)


class _LossNode(meta_parallel.ScheduleNode):
    def forward(self, inputs: Any = (), **kwargs: Any) -> Any:
        loss = self.fwd_func
        with swapped(self, fwd_func=lambda _, *args, **kwargs: loss(inputs, *args, **kwargs)):
            return super().forward((), **kwargs)
