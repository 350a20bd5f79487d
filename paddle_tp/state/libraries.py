"""Makes the ways in which Paddle, PaddleNLP and PaddleFormers save and load right for our shards.

Each replacement asks the tensors whether they are shards, and leaves all other models alone.
"""

import functools
import inspect
import os
import re
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_tp._overrides import table
from paddle_tp._overrides.rows import Row, around
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.names import lookup
from paddle_tp._paddle.tensors import to_host
from paddle_tp._paddle.wrappers import unwrap
from paddle_tp._tree import leaves
from paddle_tp._undo import UndoLog, swapped
from paddle_tp.comm.agreement import Agreement
from paddle_tp.comm.groups import check_group, tensor_parallel_group, world_group
from paddle_tp.comm.placement import placement_of
from paddle_tp.comm.roll_call import roll_call
from paddle_tp.nn.sharded_weights import is_shard, own_shards, sharded_state_dict
from paddle_tp.state import pretrained
from paddle_tp.state.conversion import aoa_conversion, library_degree, library_of, paddle_conversion
from paddle_tp.state.dense import DenseModel
from paddle_tp.state.entries import host_copy, local_entries

Stock: TypeAlias = Callable[..., Any]
_FLEX = "flex_checkpoint"
_DISTRIBUTED_FILE = re.compile(r"/\d+_\d+\.(distcp|safetensors)$")
# The Trainers' arguments under which shards would be joined or split as the library's own are,
# or the ranks would not all save at once.
_REFUSED = (
    "save_sharded_model",
    "load_sharded_model",
    "load_from_hf",
    "enable_zero_cost_checkpoint",
    "save_on_each_node",
    "ordered_save_group_size",
)


def adapt_saving(model: Layer, log: UndoLog) -> None:
    """Make a model whose shards have their final placements save and load as the dense one."""
    install()
    for layer in model.sublayers(include_self=True):
        if own_shards(layer):
            log.set(layer, "sharded_state_dict", MethodType(sharded_state_dict, layer))


def install() -> None:
    """Apply the rows, each of a library's as soon as that library is imported."""
    setters = [around(_set_state_dict)] * 3
    table.STATE_DICTS.replace(*setters, around(_full), around(_paddle_save))
    _on_import(table.SAVE_PRETRAINED, _save_pretrained)
    _on_import(table.SAVE_ADAPTERS, _save_adapters)
    _on_import(table.TRAINER_SAVES, _train, _save_model)
    _on_import(table.UNIFIED_CHECKPOINTS, _save_unified, _load_unified)


def _on_import(row: Row, *guards: Stock) -> None:
    def replace(log: UndoLog, module: Any) -> None:
        row.replace(*map(around, guards), log=log, module=module.__name__)

    row.change(lambda log: row.on_import(functools.partial(replace, log), log))


def _is_split(model: Layer) -> bool:
    """By us. Where the library's own tensor parallelism is on, it knows the shards."""
    held = any(own_shards(layer) for layer in model.sublayers(include_self=True))
    return held and library_degree(unwrap(model, adapters=True)) == 1


def _holders() -> Group | None:
    """The ranks that hold one copy of a library's model, or of one of its stages."""
    return tensor_parallel_group() or world_group()


# Paddle.


def _set_state_dict(
    stock: Stock, model: Layer, state_dict: Any, use_structured_name: bool = True
) -> Any:
    """A shard takes its part of a dense tensor, or a tensor of its own shape as it is."""
    parts = {}
    for name, x in Layer.state_dict(model, use_hook=False).items():
        key = name if use_structured_name else getattr(x, "name", name)
        if is_shard(x) and (placement := placement_of(x)) and key in state_dict:
            value = state_dict[key]
            value = value if isinstance(value, Tensor) else np.asarray(value)
            if tuple(value.shape) == placement.dense_shape:
                values = to_host(value) if isinstance(value, Tensor) else value
                indices = ([i for span in own for i in range(*span)] for own in placement.ranges)
                parts[key] = values[np.ix_(*indices)]
            elif list(value.shape) != list(x.shape):
                raise ValueError(
                    f"{key} has shape {list(value.shape)}. It must have the dense shape, "
                    f"{list(placement.dense_shape)}, or that of this rank's shard, {list(x.shape)}."
                )
    return stock(model, {**state_dict, **parts} if parts else state_dict, use_structured_name)


def _full(stock: Stock, model: Layer, aoa_config: Any = None, **options: Any) -> Any:
    if not _is_split(model):
        return stock(model, aoa_config, **options)
    if unknown := sorted(set(options) - {"memory_growth_threshold", "process_group"}):
        raise ValueError(f"full takes no {unknown} for a model that paddle_tp has split.")
    roll_call(check_group(options.get("process_group")) or world_group(), "full")
    return _dense_tensors(model, aoa_config or {})


def _dense_tensors(model: Layer, rules: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    dense = DenseModel(model, local_entries(model))
    conversion = aoa_conversion(model, dense.shapes, rules)
    gathered = functools.lru_cache(maxsize=1)(dense.gather)
    for name, pieces in conversion.by_stored().items():
        sources = {each: gathered(each) for each in dict.fromkeys(piece.name for piece in pieces)}
        dtype = conversion.casts.get(name, dense.tensors[pieces[0].name].dtype)
        yield name, pretrained.to_tensor(conversion.assemble(pieces, sources, np.dtype(dtype)))


def _paddle_save(stock: Stock, obj: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    """Shards are kept only if each of their ranks saves its own, into a file of its own."""
    shard = next(leaves(obj, is_shard), None) if paddle.in_dynamic_mode() else None
    # `dist.save_state_dict` deals the shards out among their holders, and keeps an index.
    if shard is not None and isinstance(path, str) and not _DISTRIBUTED_FILE.search(path):
        way_out = "For one file, save what paddle_tp.nn.dense_state_dict(model) returns."
        for group in placement_of(shard).groups:  # type: ignore[union-attr]
            try:
                alone = roll_call(
                    group, "paddle.save", socket.gethostname() + os.path.abspath(path)
                )
            except RuntimeError as error:
                raise RuntimeError(f"{error} {way_out}") from None
            if not alone:
                raise ValueError(f"Several ranks would write their shards to {path}. {way_out}")
    return stock(obj, path, *args, **kwargs)


# The libraries' models.


def _save_pretrained(stock: Stock, model: Layer, *args: Any, **kwargs: Any) -> Any:
    """The first rank saves the dense model, unless the call asks for a file from each rank."""
    if not _is_split(model):
        return stock(model, *args, **kwargs)
    if _is_flex(model, kwargs):  # all ranks write, from `Layer.full`
        roll_call(world_group(), "save_pretrained")
        return stock(model, *args, **kwargs)
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    variant, state = call.arguments.get("variant"), call.arguments.get("state_dict")
    if state is not None and not any(map(is_shard, state.values())):
        return stock(model, *args, **kwargs)
    roll_call(group := _holders(), "save_pretrained")
    if state is None:
        state = {name: entry.tensor for name, entry in local_entries(model).items()}
    if variant != _dense_variant(variant) and not kwargs.get("merge_tensor_parallel"):
        call.arguments["state_dict"] = {name: x.detach() for name, x in state.items()}
        return stock(*call.args, **call.kwargs)
    is_writer = group is None or group.rank == 0
    call.arguments.update(state_dict=_joined(state, is_writer), variant=_dense_variant(variant))
    call.apply_defaults()
    with Agreement(group, "save_pretrained"):
        return stock(*call.args, **call.kwargs) if is_writer else None


def _save_adapters(stock: Stock, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_split(model):
        return stock(model, save_directory, *args, **kwargs)
    _check_adapters(model)
    roll_call(group := _holders(), "save_pretrained")
    if _is_flex(model.model, kwargs):
        return stock(model, save_directory, *args, **kwargs)
    state = _joined(model.get_trainable_state_dict(), True)
    kwargs["variant"] = _dense_variant(kwargs.get("variant"))
    # Every rank goes through the library's method, which may wait for the others.
    with (
        Agreement(group, "save_pretrained"),
        tempfile.TemporaryDirectory() as discarded,
        swapped(model, get_trainable_state_dict=lambda *args, **kwargs: state),
    ):
        return stock(model, discarded if group and group.rank else save_directory, *args, **kwargs)


def _check_adapters(model: Any) -> None:
    if getattr(getattr(model, "lora_config", None), "loraga", False):
        raise ValueError(
            "LoRA-GA's first values are kept whole, so a split model cannot save them."
        )


def _is_flex(model: Layer, options: Mapping[str, Any]) -> bool:
    asked = options.get("save_checkpoint_format", _FLEX)
    return library_of(model) != "paddlenlp" and asked == _FLEX


def _dense_variant(variant: str | None) -> str | None:
    """A file's suffix, such as "tp01_pp00", without the tensor-parallel rank."""
    parts = [part for part in (variant or "").split("_") if part.rstrip("0123456789") != "tp"]
    return "_".join(parts) or (variant and None)


def _joined(state: Mapping[str, Any], keep: bool) -> dict[str, Any]:
    """The dense tensors in host memory, on the ranks that `keep` them."""
    dense = {}
    for x in state.values():
        if id(x) not in dense and is_shard(x) and (placement := placement_of(x)):
            whole = placement.join(x.detach())
            dense[id(x)] = host_copy(whole) if keep else None
    return {name: dense.get(id(x), x) for name, x in state.items()}


# Their Trainers.


def _train(stock: Stock, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_split(trainer.model):
        _check_trainer(trainer)
        if getattr(trainer.args, "unified_checkpoint", False):
            # Each rank keeps its optimizer's state in a file of its own, and saves at once.
            trainer.args.unified_checkpoint_config = ["ignore_merge_optimizer"]
    return stock(trainer, *args, **kwargs)


def _save_model(stock: Stock, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint holds shards, to be resumed. What is saved outside of training is dense."""
    if not _is_split(trainer.model):
        return stock(trainer, *args, **kwargs)
    _check_trainer(trainer)
    call = inspect.signature(stock).bind(trainer, *args, **kwargs)
    call.apply_defaults()
    if not trainer.is_in_train or call.arguments["merge_tensor_parallel"]:
        call.arguments["merge_tensor_parallel"] = True
        if "last_fc_to_hf" in call.arguments and not trainer.is_in_train:
            call.arguments["last_fc_to_hf"] = True
        if library_of(unwrap(trainer.model, adapters=True)) is None:
            return _save_plain(stock, call)
    return stock(*call.args, **call.kwargs)


def _save_plain(stock: Stock, call: inspect.BoundArguments) -> None:
    """For a model of no library, the Trainers' methods cannot join shards."""
    trainer = call.args[0]
    roll_call(group := _holders(), "save_model")
    entries = local_entries(trainer.model)
    state = _joined({k: e.tensor for k, e in entries.items()}, group is None or group.rank == 0)
    call.arguments["merge_tensor_parallel"] = False
    if "last_fc_to_hf" in call.arguments:
        call.arguments["last_fc_to_hf"] = False
    stock(*call.args, **call.kwargs)
    with Agreement(group, "save_model"):
        if trainer.args.should_save:
            folder = call.arguments["output_dir"] or trainer.args.output_dir
            paddle.save(state, os.path.join(folder, "model_state.pdparams"))


def _check_trainer(trainer: Any) -> None:
    given = vars(trainer.args)
    refused = [f"{name}={given[name]!r}" for name in _REFUSED if given.get(name)]
    for name in ("save_checkpoint_format", "load_checkpoint_format"):
        if given.get(name, _FLEX) != _FLEX:
            refused.append(f"{name}={given[name]!r}")
    if refused:
        raise ValueError(
            f"With {refused[0]}, the Trainer would misplace the shards of a model that paddle_tp "
            "has split. Leave its checkpoints at their defaults, and load pretrained weights with "
            "parallelize(model, weights=folder)."
        )
    _check_adapters(trainer.model)


def _unified(model: Any) -> tuple[DenseModel, str]:
    """What a unified checkpoint holds of a model, and the stem of its files' names."""
    inner = unwrap(model := unwrap(model), adapters=True)
    entries = local_entries(inner)
    if inner is model:
        return DenseModel(inner, entries), "model"
    trained = {name: entries[name] for name in model.get_trainable_state_dict()}
    return DenseModel(inner, trained), "peft_model"


def _save_unified(
    stock: Stock, handler: Any, model: Any, optimizer: Any, output_dir: str, *args: Any
) -> None:
    if not _is_split(model):
        return stock(handler, model, optimizer, output_dir, *args)
    roll_call(group := _holders(), "save_model")
    dense, stem = _unified(model)
    conversion = paddle_conversion(dense.model, dense.shapes, dense.shapes)
    pretrained.write(dense, conversion, group, output_dir, native_stem=stem)
    if handler.args.should_save:
        target = "paddlenlp.trainer.unified_checkpoint.utils:save_model_config"
        lookup(target, table.UNIFIED_CHECKPOINTS.feature)(unwrap(model), output_dir)


def _load_unified(stock: Stock, handler: Any, model: Any, resume_from_checkpoint: str) -> None:
    if not _is_split(model):
        return stock(handler, model, resume_from_checkpoint)
    dense, stem = _unified(model)
    pretrained.load_into(dense, _holders(), resume_from_checkpoint, stem)
