"""`patch(model)`: runs the model's calls under interception, and tidies what they return.

No Layer or Parameter is replaced. All state hangs on the model, so that a deep copy gets its own.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._paddle import sites, wrappers
from paddle_tp._paddle.modes import entry_point, in_static_graph
from paddle_tp.comm import collectives
from paddle_tp.fuse import deferred, trainer_log
from paddle_tp.fuse.call import PatchOptions, Step
from paddle_tp.fuse.deferred import DeferredLogits, UnfusableError
from paddle_tp.fuse.edits import Edits
from paddle_tp.fuse.interception import current
from paddle_tp.fuse.operations import InterceptedCall
from paddle_tp.fuse.parts import built_vocabularies, configured_vocabularies, unwrap
from paddle_tp.fuse.report import Report
from paddle_tp.head.decoding import linear_top_k

Function = Callable[..., Any]
_STATE = "_paddle_tp_fusion"


class Fusion:
    """One patched model."""

    def __init__(self, model: Any, options: PatchOptions, edits: Edits) -> None:
        self.model, self.options, self.edits = model, options, edits
        self.report = Report(type(model).__name__)
        self.built = built_vocabularies(model)
        self.step: Step | None = None
        self.is_default = False  # a later `patch` may take it over
        self.default_edits = edits
        self.falls_back = False  # to the stock model, where `patch` itself would raise
        self.has_given_up = False

    def applies(self) -> bool:
        wanted = self.model.training or self.options.eval_logits is not True
        return wanted and not in_static_graph()

    @entry_point
    def run(self, function: Callable[[], Any], *, is_loss: bool = False, keep: bool = False) -> Any:
        """`function()`, with heads deferred and their losses fused.

        `is_loss` says that it should fuse one. With `keep`, stand-ins stay in its result.
        """
        if current() is not None or self.has_given_up:
            return function()
        trainer_log.look_for_trainer(self.options, self.report, self.edits, self.model.training)
        vocabularies = frozenset(self.built | configured_vocabularies(self.model))
        call = InterceptedCall(
            self.options, self.report, vocabularies, self.model.training, self.step
        )
        rewind = sites.random_states() if self.falls_back else None
        self.report.cause = self.report.cause if is_loss else None
        try:
            with call.running():
                if is_loss and wrappers.is_pipe(self.model):  # its stand-ins exist already
                    call.watch_everything()
                result = function()
                result = result if keep else deferred.substitute(result, self._returned)
        except Exception as error:
            if rewind is None or not call.has_deferred:
                raise _named(error)  # noqa: B904 - it keeps its own cause
            problem = f"{type(error).__name__}: {_first_line(error)}"
        else:
            if is_loss and not self.report.fused:
                self.report.warn("no head's result reached Paddle's cross entropy to be fused")
            return result
        rewind()
        self.has_given_up = True
        result = function()  # an error of the model's own comes again here
        self.report.warning = None
        self.report.warn(f"the patch is off, since a step failed with it ({problem})")
        return result

    def _returned(self, logits: DeferredLogits) -> Tensor | None:
        predicts = logits.is_taken or trainer_log.is_predicting()
        if self.options.eval_logits == "ids" and not self.model.training and predicts:
            return _ids(logits)
        return None if logits.is_taken and not logits.is_made else logits.made("its return")


def _ids(logits: DeferredLogits) -> Tensor:
    if (z := deferred.factors_of(logits)) is not None:
        return linear_top_k(**z.arguments(), k=1)[1].squeeze(-1)
    z, real = logits.layout, logits.made("argmax")
    return (collectives.gather(real, z.group, z.axis) if z.is_shard else real).argmax(z.axis)


def _named(error: Exception) -> Exception:
    if deferred.TYPE_NAME not in str(error) or isinstance(error, UnfusableError):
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


def fusion_of(model: Any) -> Fusion | None:
    return vars(unwrap(model)[-1]).get(_STATE)


def fuse(outermost: Any, options: PatchOptions, edits: Edits) -> Fusion:
    *around, model = unwrap(outermost)
    name = type(model).__name__
    if (fusion := fusion_of(model)) is not None:
        if not fusion.is_default:
            raise ValueError(f"This {name} is patched already. Call undo() on that patch first.")
        edits.set_all(fusion, {"options": options, "is_default": False, "edits": edits})
    else:
        fusion = Fusion(model, options, edits)
        if sites.is_static_function(vars(model).get("forward")):
            raise ValueError(f"The forward of this {name} has been replaced by to_static.")
        if not (fusion.built or configured_vocabularies(model) or wrappers.is_pipe(model)):
            raise TypeError(
                f"patch found no vocabulary in {name}: it has no config.vocab_size, no embedding "
                "and no weight matrix."
            )
        edits.set(model, _STATE, fusion)
        (_fuse_pipe if wrappers.is_pipe(model) else _fuse_plain)(model, around, edits)
    if wrappers.is_pipe(model) and not wrappers.is_last_stage(model):
        edits.lines.append(f"{name}: nothing, as another pipeline stage holds the head")
    else:
        edits.lines.append(f"{name}: a head and its cross entropy are fused {options}")
    return fusion


def _fuse_plain(model: Any, around: list[Any], edits: Edits) -> None:
    _set_forward(model, around, _run_whole, edits)
    # The model's own hooks, and a `forward` that replaces ours later, must see the logits too.
    # `Layer.__call__` enters through this method only if the layer has a hook.
    edits.set(model, sites.CALL_WITH_HOOKS, _method(model, sites.CALL_WITH_HOOKS, _run_whole))
    edits.on_undo(model.register_forward_pre_hook(_do_nothing).remove)


def _do_nothing(layer: Any, inputs: Any) -> None:
    return None


@entry_point
def _run_whole(fusion: Fusion, function: Function, args: Any, kwargs: Any) -> Any:
    return fusion.run(lambda: function(*args, **kwargs))


def _fuse_pipe(model: Any, around: list[Any], edits: Edits) -> None:
    """A schedule calls the stage and its loss one after the other, with stand-ins in between."""
    _set_forward(model, around, _run_stage, edits)
    if not wrappers.is_last_stage(model):
        return
    losses = wrappers.pipeline_losses(model)
    for index, loss in enumerate(losses):
        if isinstance(loss, paddle.nn.Layer):
            forward = vars(loss).get("forward") or functools.partial(_forward_of_class, loss)
            edits.set(loss, "forward", functools.partial(_run_loss, model, forward))
        elif loss is not None:
            losses[index] = functools.partial(_run_loss, model, loss)
            edits.on_undo(functools.partial(losses.__setitem__, index, loss))


def _forward_of_class(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Looked up in each call, since a criterion's adapter is on its class only while one runs."""
    return type(layer).forward(layer, *args, **kwargs)


@entry_point
def _run_stage(fusion: Fusion, function: Function, args: Any, kwargs: Any) -> Any:
    model, chunk = fusion.model, args[1] if len(args) > 1 else kwargs.get("chunk_id")
    ends = wrappers.is_last_stage(model) and wrappers.is_last_chunk(model, chunk)
    if ends and any(loss is not None for loss in wrappers.pipeline_losses(model)):
        return fusion.run(lambda: function(*args, **kwargs), keep=True)
    trainer_log.look_for_trainer(fusion.options, fusion.report, fusion.edits, model.training)
    return function(*args, **kwargs)


@entry_point
def _run_loss(model: Any, loss: Function, *args: Any, **kwargs: Any) -> Any:
    fusion = vars(model).get(_STATE)
    if fusion is None or not fusion.applies():
        return loss(*args, **kwargs)

    def function() -> Any:
        if current() is None:  # the patch has given up
            return deferred.with_real_logits("its loss", loss, args, kwargs)
        return loss(*args, **kwargs)

    return fusion.run(function, is_loss=True)


def _set_forward(model: Any, around: list[Any], run: Function, edits: Edits) -> None:
    forward = _method(model, "forward", run)
    for wrapper in around:  # LoRA keeps the bound method that it found
        if vars(wrapper).get("forward") == model.forward:
            edits.set(wrapper, "forward", forward)
    edits.set(model, "forward", forward)


def _method(model: Any, name: str, run: Function) -> MethodType:
    """The model's method of this name, through `run` whenever the patch applies."""
    own = vars(model).get(name)
    is_bound = getattr(own, "__self__", None) is model
    unbound: Any = getattr(own, "__func__", None) if is_bound else None
    loose = None if unbound else own

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        fusion = vars(self).get(_STATE)  # None in a wrapper that kept this method past undo()
        stock = loose or MethodType(unbound or getattr(type(self), name), self)
        if fusion is None or not fusion.applies():
            return stock(*args, **kwargs)
        return run(fusion, stock, args, kwargs)

    original = unbound or getattr(type(model), name)
    functools.update_wrapper(method, original)
    vars(method)["__signature__"] = inspect.signature(original)  # for `jit.save` and the Trainer
    return MethodType(method, model)
