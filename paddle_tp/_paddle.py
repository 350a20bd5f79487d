"""Every private Paddle name that the package uses, so that a new release costs one edit."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import paddle
from paddle import Tensor, _C_ops
from paddle.base import core
from paddle.base.framework import EagerParamBase
from paddle.distributed import collective
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.jit.dy2static.py_layer import StaticPyLayerContext

__all__ = ["Group", "core"]

Function = TypeVar("Function", bound=Callable[..., Any])


def is_tensor(value: object) -> bool:
    """True for an eager tensor and for its stand-in in a static graph."""
    return isinstance(value, Tensor | paddle.pir.Value)


def is_eager_parameter(value: object) -> bool:
    return isinstance(value, EagerParamBase)


def has_data(x: Tensor) -> bool:
    return bool(x._is_initialized())


def in_static_graph() -> bool:
    """True under `to_static(full_graph=True)`, `jit.save` and `enable_static()`."""
    return not paddle.in_dynamic_mode()


def eager_mode() -> AbstractContextManager[None]:
    """Run ops at once, even while a static graph is being traced."""
    return paddle.base.dygraph.guard() if in_static_graph() else nullcontext()


def entry_point(function: Function) -> Function:
    """Keep `to_static` out of a public function.

    With `full_graph=True` the function runs as written, and builds its part of the graph. With
    `full_graph=False` it breaks the graph, and runs eagerly with the bytecode translator off.
    """

    @functools.wraps(function)
    def untranslated(*args: Any, **kwargs: Any) -> Any:
        translator = core.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            core.set_eval_frame(translator)

    return paddle.jit.not_to_static(untranslated)


def trace_custom_gradient(
    output: Tensor,
    inputs: Sequence[Tensor],
    backward: Callable[..., Sequence[Tensor | None]],
    save_inputs: bool,
) -> Tensor:
    """`output`, which was traced from detached `inputs`, with `backward` as its gradient.

    Paddle calls `backward` later, on a copy of the graph, so it may use no traced value but its
    arguments: the output's gradient, and with `save_inputs` the inputs.
    """
    context = StaticPyLayerContext()

    def forward(value: Tensor, *values: Tensor) -> Tensor:
        if save_inputs:
            context.save_for_backward(*values)
        return paddle.assign(value)

    def differentiate(gradient: Tensor) -> list[Tensor | None]:
        return [None, *backward(gradient, *(context.saved_tensor() if save_inputs else ()))]

    result = paddle.static.nn.static_pylayer(forward, [output, *inputs], differentiate)
    result.stop_gradient = False
    return result


def dtype_name(tensor: Tensor) -> str:
    """'float32', 'bfloat16' and so on, in every mode."""
    name = str(tensor.dtype.name).lower()
    return {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}.get(
        name, name
    )


def device_type(tensor: Tensor | None = None) -> str:
    """'cpu', 'gpu', 'xpu' or a plug-in's name: the tensor's device, or else the current one."""
    if tensor is None or isinstance(tensor, paddle.pir.Value):
        return paddle.get_device().split(":")[0]
    place = tensor.place
    if place.is_custom_place():
        return place.custom_device_type()
    return "gpu" if place.is_gpu_place() else "xpu" if place.is_xpu_place() else "cpu"


def amp_dtype() -> str | None:
    """The dtype to which `auto_cast` is casting matmuls now, if any."""
    state = core._get_amp_attrs()
    return None if state._amp_level == core.AmpLevel.O0 else state._amp_dtype


def without_amp() -> AbstractContextManager[None]:
    return paddle.amp.auto_cast(enable=False) if amp_dtype() else nullcontext()


def hybrid_group() -> Any:
    """Fleet's HybridCommunicateGroup, or None before `fleet.init`."""
    return topology._HYBRID_PARALLEL_GROUP


def c_identity(x: Tensor, group: Group) -> Tensor:
    return mp_ops._c_identity(x, group=group)


def c_concat(x: Tensor, group: Group) -> Tensor:
    return mp_ops._c_concat(x, group=group)


def graph_all_reduce(x: Tensor, group: Group) -> Tensor:
    """`dist.all_reduce` refuses a group in a static graph, and `jit.save` drops it without one."""
    return _C_ops.all_reduce(x, group.id, int(paddle.distributed.ReduceOp.SUM))


def graph_all_gather(x: Tensor, group: Group) -> Tensor:
    return _C_ops.all_gather(x, group.id, group.nranks)


def last_traced_collective() -> Tensor | None:
    """A value that is ready only once the graph's latest collective has finished."""

    def communicates(op: Any) -> bool:
        if op.name() == "pd_op.pylayer":
            return any(communicates(inner) for block in op.blocks() for inner in block.ops)
        return op.name() in ("pd_op.all_reduce", "pd_op.all_gather")

    block = paddle.pir.get_current_insertion_point().block()
    in_backward = block.parent_op.name() == "pd_op.pylayer"
    for scope in (block, block.parent_block) if in_backward else (block,):
        for op in filter(communicates, reversed(scope.ops)):
            return next(value for value in op.results() if value.initialized())
    return None


def wrap_process_group_factory(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace the function through which `new_group` creates every process group."""
    collective._new_process_group_impl = wrap(collective._new_process_group_impl)


def wrap_model_parallel_op(
    name: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> None:
    """Replace one of fleet's `_c_*` functions in both modules that export it."""
    replacement = entry_point(wrap(getattr(mp_ops, name)))
    setattr(mp_ops, name, replacement)
    setattr(collective, name, replacement)


def default_group() -> Group:
    return collective._get_default_group()


def to_param_attr(attr: Any) -> paddle.ParamAttr:
    """A ParamAttr from anything that a layer's `weight_attr` may be."""
    if attr is False:
        raise ValueError("weight_attr=False would leave the layer without its weight.")
    return paddle.ParamAttr._to_attr(attr)


def fused_linear_param_grad_add(x: Tensor, dy: Tensor, total: Tensor) -> Tensor:
    """total += x.T @ dy through cuBLAS, in place, where `total` is float32. GPUs only."""
    return _C_ops.fused_linear_param_grad_add(x, dy, total, None, True, False)[0]


def provide_device_id() -> None:
    """`PipelineLayer` reads this attribute, which a CPU build of Paddle never sets."""
    paddle.distributed.ParallelEnv._device_id = 0


def replace_process_group(group: Group, process_group: Any) -> None:
    group._pg = process_group


def fleet_strategy() -> Any:
    """The strategy that `fleet.distributed_model` will read."""
    return paddle.distributed.fleet.fleet._user_defined_strategy


def forget_pipeline_shapes(engine: Any) -> None:
    """Fleet's stages tell each other their tensors' shapes only once, unless made to forget."""
    engine._p2p_helper.clear_meta_cache()


def optimizer_slots(optimizer: Any, parameters: Sequence[Tensor]) -> dict[str, dict[str, Tensor]]:
    """By parameter name, the tensors that a plain optimizer keeps for it, created if need be."""
    optimizer._create_accumulators(
        paddle.base.framework.default_main_program().global_block(), parameters
    )
    slots: dict[str, dict[str, Tensor]] = {}
    for parameter in parameters:
        master = optimizer._master_weights.get(parameter.name)
        owner = parameter.name if master is None else master.name
        slots[parameter.name] = {
            kind: by_owner[owner]
            for kind, by_owner in optimizer._accumulators.items()
            if owner in by_owner
        } | ({} if master is None else {"master_weight": master})
    return slots


def unwrap_optimizer(optimizer: Any) -> tuple[Any, list[Tensor], Any]:
    """The plain optimizer inside fleet's wrappers, its parameters, and its learning rate."""
    while "_inner_opt" in vars(optimizer):
        optimizer = optimizer._inner_opt
    entries = optimizer._parameter_list
    parameters = [p for e in entries for p in (e["params"] if isinstance(e, dict) else [e])]
    return optimizer, parameters, optimizer._learning_rate


def norm_epsilon(layer: Any) -> float | None:
    """That of Paddle's, PaddleNLP's or our own norm layers."""
    names = ("_epsilon", "epsilon", "variance_epsilon", "eps")
    return next((getattr(layer, name) for name in names if hasattr(layer, name)), None)


def embedding_padding_index(layer: paddle.nn.Embedding) -> int | None:
    return layer._padding_idx


def layer_norm_shape(layer: paddle.nn.LayerNorm) -> list[int]:
    return layer._normalized_shape


def wrapped_model(wrapper: paddle.nn.Layer) -> paddle.nn.Layer | None:
    """The model inside `DataParallel` or one of fleet's wrappers."""
    return dict(wrapper.named_children()).get("_layers")


def pipeline_settings(model: Any) -> tuple[list[Any], int, bool]:
    """A PipelineLayer's loss functions and recompute interval, and whether its stage is last."""
    return model._loss_fn, model._recompute_interval, model._stage_id == model._num_stages - 1


def is_stage_3_parameter(parameter: Tensor) -> bool:
    """Under fleet's sharding stage 3, a parameter is whole only inside its own layer's call."""
    return hasattr(parameter, "fw_storage")
