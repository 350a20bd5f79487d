"""Keeps Paddle's distributed wrappers from destroying what differs between tensor-parallel ranks.

They assume that those ranks hold equal inputs and activations, and some that they hold equal
weights. Token slices and shards break both assumptions. The guards are the same on every device.
`init` installs them, and so does the first Layer of this package, under the user's `fleet.init`.
"""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._overrides import data_parallel, pipeline, table
from paddle_tp._overrides.fleet_layers import watch_fleet_layers
from paddle_tp._overrides.rows import Row, Stock, apply_or_warn, around
from paddle_tp._paddle.groups import Group, default_group, hybrid_group
from paddle_tp._paddle.modes import in_static_graph
from paddle_tp._paddle.tensors import to_host
from paddle_tp._paddle.wrappers import is_pipe
from paddle_tp._tree import leaves, map_leaves
from paddle_tp.comm import transport
from paddle_tp.comm.agreement import Agreement, checksum
from paddle_tp.comm.groups import check_group, meet, tensor_parallel_group
from paddle_tp.comm.placement import groups_of
from paddle_tp.comm.unchecked import is_unchecked

# On fleet's tensor-parallel group: the latest inputs, before and after fleet's broadcast.
_BROADCAST = "paddle_tp_broadcast_inputs"
_REDUCED = "paddle_tp_reduced"  # a flag on a parameter, and their list on their optimizer
# A pipeline's first sends, which reach every chunk of an interleaved schedule, are compared.
_COMPARED_SENDS = 64
_SENDS = "paddle_tp_sends"
_SAMPLE = 1024  # entries of each tensor
_ROUNDING = 0.02  # the relative difference that kernels which are not deterministic may cause


def install(*, on_every_rank: bool = False) -> None:
    """`on_every_rank` promises that all ranks of the job call this, so that a guard may talk.

    A guard whose target is missing warns here, and raises in the feature that relies on it.
    """
    if paddle.distributed.get_world_size() == 1:
        return
    data_parallel.watch_data_parallel()
    # The optimizers' guards build on the ops, which import this module.
    importlib.import_module("paddle_tp.state.stepping").install(on_every_rank=on_every_rank)
    rows = [row for row in GUARDS if on_every_rank or row is not table.PIPELINE_ENGINE]
    apply_or_warn(watch_fleet_layers, *(functools.partial(_require, row) for row in rows))


def _require(row: Row) -> None:
    if not row.is_applied:
        row.replace(*map(around, GUARDS[row]))


def check_token_slices() -> None:
    """For an op whose ranks hold different tokens: raise if fleet has overwritten them.

    It is free, except that the first call after a broadcast of inputs compares them on the host.
    """
    if in_static_graph() or (group := tensor_parallel_group()) is None:
        return
    install()
    _require(table.INPUT_BROADCAST)
    if hybrid_group().get_pipe_parallel_world_size() > 1:
        _require(table.STAGE_EXCHANGE)
    pairs = vars(group).pop(_BROADCAST, None)
    if pairs is None or is_unchecked():
        return
    with Agreement(group, "an op on token slices"):
        if any(to_host(old).tobytes() != to_host(new).tobytes() for old, new in pairs):
            raise ValueError(
                "This op takes each rank's own tokens, but fleet.distributed_model has replaced "
                "the model's inputs with those of the first rank. Set "
                'strategy.hybrid_configs["mp_configs"].need_broadcast_data = False.'
            )


def is_reduced_to_owner(parameter: Tensor) -> bool:
    """Whether sharding stage 1 has left the true gradient only on the rank that will apply it."""
    _require(table.STAGE_1)
    return getattr(parameter, _REDUCED, False)


def _reduce_to_owners(
    reduce: Stock, optimizer: Any, parameter_list: Any, *args: Any, **kwargs: Any
) -> Any:
    parameters = list(leaves(parameter_list, Tensor))
    vars(optimizer).setdefault(_REDUCED, []).extend(parameters)
    for parameter in parameters:
        setattr(parameter, _REDUCED, True)
    return reduce(optimizer, parameter_list, *args, **kwargs)


def _use_up_gradients(method: Stock, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    for parameter in vars(optimizer).pop(_REDUCED, ()):
        setattr(parameter, _REDUCED, False)
    return method(optimizer, *args, **kwargs)


def _takes_token_slices(model: paddle.nn.Layer) -> bool:
    layers = model.sublayers(include_self=True)
    return any(getattr(layer, "takes_token_slices", False) for layer in layers)


def _embeds_whole_ids(model: paddle.nn.Layer) -> bool:
    """Whether it has an embedding that is split over ranks, to which all must give the same ids."""
    return any(
        groups_of(parameter)
        for layer in model.sublayers(include_self=True)
        if isinstance(layer, paddle.nn.Embedding) or hasattr(layer, "num_embeddings")
        for parameter in layer.parameters(include_sublayers=False)
    )


def _ids_differ(inputs: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """The ids are `input_ids`, or else the first integer tensor."""
    given = leaves([keywords.get("input_ids"), inputs, keywords], Tensor)
    ids = [x for x in given if x.dtype in (paddle.int64, paddle.int32)]
    if not ids or is_unchecked() or in_static_graph():
        return False
    with Agreement(tensor_parallel_group(), "a model's forward") as agreement:
        agreement.tell(checksum(to_host(ids[0]).tobytes()))
    return any(told != agreement.told[0] for told in agreement.told)


def _broadcast_inputs(broadcast: Stock, wrapper: Any, /, *inputs: Any, **keywords: Any) -> None:
    """Skip it for Layers on token slices. Otherwise keep evidence for `check_token_slices`."""
    strategy = wrapper._strategy
    if strategy is not None and not strategy.hybrid_configs["mp_configs"].need_broadcast_data:
        return
    if "takes_token_slices" not in vars(wrapper):
        wrapper.takes_token_slices = _takes_token_slices(wrapper)
        wrapper.embeds_whole_ids = _embeds_whole_ids(wrapper)
    if wrapper.embeds_whole_ids and _ids_differ(inputs, keywords):
        # These are no slices, but whole batches, and the program relies on the broadcast.
        broadcast(wrapper, *inputs, **keywords)
        return
    if wrapper.takes_token_slices:
        return
    tensors = [x for x in leaves([inputs, keywords], Tensor) if x.size]
    before = [x.detach().clone() for x in tensors]
    broadcast(wrapper, *inputs, **keywords)
    if (group := tensor_parallel_group()) is not None:
        vars(group)[_BROADCAST] = list(
            zip(before, [x.detach().clone() for x in tensors], strict=True)
        )


def _pipeline_parallel(build: Stock, engine: Any, layers: Any, *args: Any, **kwargs: Any) -> None:
    """Send whole tensors if any stage works on token slices."""
    build(engine, layers, *args, **kwargs)
    if pipeline.sends_partially():
        stages = check_group(hybrid_group().get_pipe_parallel_group())
        with Agreement(stages, "fleet.distributed_model") as agreement:
            agreement.tell(int(_takes_token_slices(layers)))
        pipeline.set_partial_sends(not any(sliced for (sliced,) in agreement.told))


def _exchange_between_stages(
    exchange: Stock, tensor_send_next: Any, tensor_send_prev: Any, *args: Any, **kwargs: Any
) -> Any:
    """NCCL sends only contiguous tensors, and a stage may end, or begin, with a transpose."""
    sent = map_leaves(
        (tensor_send_next, tensor_send_prev),
        Tensor,
        lambda x: x if x.is_contiguous() else x.detach().contiguous(),
    )
    tensors = list(leaves(sent, Tensor))
    if tensors and kwargs.get("batch_p2p_comm", True) and pipeline.sends_partially():
        engine = vars(kwargs["send_recv_meta"])
        engine[_SENDS] = engine.get(_SENDS, 0) + 1
        for x in tensors if engine[_SENDS] <= _COMPARED_SENDS else ():
            _refuse_splicing(x)
    return exchange(*sent, *args, **kwargs)


def _refuse_splicing(x: Tensor) -> None:
    """Raise if the tensor-parallel ranks are about to send 1 / P each of different tensors."""
    group, size = hybrid_group().get_model_parallel_group(), int(x.size)
    row = np.zeros(1 + _SAMPLE)
    if size:
        places = paddle.to_tensor(np.random.default_rng(0).integers(size, size=_SAMPLE))
        row[0], row[1:] = size, to_host(x.detach().astype("float32").flatten().gather(places))
    rows = to_host(transport.start_stack(paddle.to_tensor(row), group).wait())
    sizes, samples = rows[:, 0], np.nan_to_num(rows[:, 1:], nan=0, posinf=0, neginf=0)
    if (sizes % group.nranks).all():  # fleet sends whole what it cannot divide
        return
    if np.ptp(sizes) or np.ptp(samples, axis=0).sum() > _ROUNDING * abs(samples).max(0).sum():
        raise ValueError(
            "The tensor-parallel ranks hold different values at the edge of this pipeline stage, "
            "such as token slices, but fleet would splice them into one tensor. Set "
            'strategy.pipeline_configs = {"enable_partial_send_recv": False}, or use '
            "paddle_tp.pipeline.Runner."
        )


def _data_parallel(
    build: Stock, wrapper: Any, layers: paddle.nn.Layer, *args: Any, **kwargs: Any
) -> None:
    """Start from the weights of the first rank of `group`, and not from those of rank 0."""
    divided = is_pipe(layers) or any(map(groups_of, layers.parameters()))
    if not (divided and paddle.distributed.is_initialized()):
        build(wrapper, layers, *args, **kwargs)
    elif (group := _argument(args, 4, kwargs, "group") or default_group()).nranks == 1:
        # Paddle's reducer would crash, since such a group has no process group.
        build(wrapper, layers, SimpleNamespace(nranks=1))
    else:
        _refuse_mixing("DataParallel", layers.parameters(), group)
        if is_pipe(layers) and meet(hybrid_group().get_pipe_parallel_group(), group):
            raise ValueError(
                f"DataParallel would make ranks {group.ranks} hold equal weights, but they are "
                "different pipeline stages. Use fleet.distributed_model."
            )
        with table.DATA_PARALLEL_SOURCE.temporarily(
            lambda sync: functools.partial(sync, comm_group=group, src_rank=group.ranks[0])
        ):
            build(wrapper, layers, *args, **kwargs)
    data_parallel.link(wrapper)


def _sharding_stage_2(build: Stock, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    parameters = leaves(_argument(args, 0, kwargs, "params"), Tensor)
    _refuse_mixing("Sharding stage 2", parameters, _argument(args, 2, kwargs, "group"))
    build(optimizer, *args, **kwargs)


def _sharding_stage_3(build: Stock, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    parameters = _argument(args, 0, kwargs, "layer").parameters()
    _refuse_mixing("Sharding stage 3", parameters, _argument(args, 2, kwargs, "group"))
    build(wrapper, *args, **kwargs)


def _broadcast_parameters(broadcast: Stock, *args: Any, **kwargs: Any) -> None:
    """Fleet skips shards only when it broadcasts over its own tensor-parallel group."""
    if not _argument(args, 3, kwargs, "is_model_parallel"):
        parameters = _argument(args, 0, kwargs, "model").parameters()
        _refuse_mixing("Fleet", parameters, _argument(args, 1, kwargs, "comm_group"))
    broadcast(*args, **kwargs)


def _refuse_mixing(wrapper: str, parameters: Iterable[Tensor], group: Group | None) -> None:
    """Raise if two ranks of `group`, which is all ranks if None, hold different shards."""
    for parameter in parameters:
        for holders in () if getattr(parameter, "no_sync", False) else groups_of(parameter):
            if meet(holders, replicas := group or default_group()):
                raise ValueError(
                    f"{wrapper} would make ranks {replicas.ranks} hold equal weights, but ranks "
                    f"{holders.ranks} hold different shards of {parameter.name}. Replicas need a "
                    "group of their own: start with paddle_tp.init(tensor=...), and pass the "
                    "data-parallel or sharding group of its result."
                )


def _argument(args: tuple[Any, ...], position: int, kwargs: dict[str, Any], name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


# What runs in place of each row's targets.
GUARDS: Mapping[Row, tuple[Callable[..., Any], ...]] = MappingProxyType(
    {
        table.DATA_PARALLEL: (_data_parallel,),
        table.SHARD_REFUSALS: (_sharding_stage_2, _sharding_stage_3, _broadcast_parameters),
        table.INPUT_BROADCAST: (_broadcast_inputs,),
        table.STAGE_EXCHANGE: (_exchange_between_stages,),
        table.PIPELINE_ENGINE: (_pipeline_parallel,),
        table.STAGE_1: (_reduce_to_owners, _use_up_gradients, _use_up_gradients) * 2,
    }
)
