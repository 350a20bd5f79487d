"""`patch()`: our functions in place of the libraries' shared ones, under their signatures."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paddle import Tensor

from paddle_tp._paddle.modes import device_type, entry_point
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.compat import matmul
from paddle_tp.compat.fused_loss import FusedHeadAndCrossEntropy, fused_head_and_loss_fn
from paddle_tp.fuse.edits import Edits
from paddle_tp.fuse.libraries import FORMERS, NLP

MARK = "_paddle_tp_replacement"


@dataclass(frozen=True)
class _Matmul:
    """One definition of a sharded matmul. Its signature is read from the function itself."""

    module: str
    transposed: bool = False  # the weight is [V, H], where no `transpose_y` argument says
    always_sharded: bool = False  # above degree 1, whatever `is_distributed` says
    has_xpu_path: bool = False
    name: str = "parallel_matmul"


_MATMULS = {
    NLP: (
        _Matmul("tensor_parallel_utils", transposed=True, has_xpu_path=True),
        _Matmul("tensor_parallel_utils", name="parallel_linear"),
        *(
            _Matmul(f"{folder}.modeling")
            for folder in ("llama", "qwen2", "gpt", "gemma", "qwen", "qwen2_moe", "mistral")
        ),
        *(_Matmul(f"{folder}.modeling") for folder in ("mixtral", "deepseek_v2", "chatglm_v2")),
        *(
            _Matmul(f"{folder}.modeling", transposed=True, always_sharded=True)
            for folder in ("bloom", "chatglm", "glm")
        ),
    ),
    FORMERS: (_Matmul("tensor_parallel_utils", has_xpu_path=True),),
}


def replace_functions(library: str, edits: Edits) -> None:
    def module(name: str) -> Any:
        return importlib.import_module(f"{library}.transformers.{name}")

    home = module("tensor_parallel_utils")
    if hasattr(home.fused_head_and_loss_fn, MARK):
        raise ValueError(f"{library} is patched already. Call undo() on that patch first.")
    pairs: list[tuple[Any, Any]] = []
    for row in _MATMULS[library]:
        stock = getattr(module(row.module), row.name)
        pairs.append((stock, _with_signature(stock, _matmul(row, stock))))
    fused = _with_signature(home.fused_head_and_loss_fn, _fused_loss)
    # A class of its own, so that undoing leaves alone whoever imported ours.
    layer = type("FusedHeadAndCrossEntropy", (FusedHeadAndCrossEntropy,), {})
    pairs += [(home.fused_head_and_loss_fn, fused), (home.FusedHeadAndCrossEntropy, layer)]
    for stock, ours in pairs:
        places = edits.rebind(stock, ours)
        edits.lines.append(
            f"{stock.__module__}.{stock.__name__}: replaced in {places} place{'s' * (places != 1)}"
        )


def _fused_loss(given: dict[str, Any]) -> Tensor:
    return fused_head_and_loss_fn(*given.values())  # the libraries name the degree differently


def _with_signature(
    stock: Callable[..., Any], body: Callable[[dict[str, Any]], Tensor]
) -> Callable[..., Tensor]:
    """A function that takes the arguments of `stock`, and hands them to `body` in their order."""
    signature = inspect.signature(stock)

    def replacement(*args: Any, **kwargs: Any) -> Tensor:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return body(bound.arguments)

    replacement.__name__ = replacement.__qualname__ = stock.__name__
    vars(replacement).update({"__signature__": signature, MARK: True})
    return entry_point(replacement)


def _matmul(row: _Matmul, stock: Callable[..., Tensor]) -> Callable[[dict[str, Any]], Tensor]:
    # In the closure, not a module's global, `stock` is out of reach of `rebind`.
    def body(given: dict[str, Any]) -> Tensor:
        if row.has_xpu_path and device_type() == "xpu" and matmul.xpu_layer() is not None:
            return stock(**given)
        (x_name, x), (weight_name, weight), *_ = given.items()
        bias, transpose_y = given.get("bias"), given.get("transpose_y", row.transposed)
        keep_sharded = given.get("tensor_parallel_output", given.get("parallel_output"))
        group = tensor_parallel_group() if row.always_sharded else matmul.group_of(weight)
        names = x_name, weight_name
        return matmul.logits(names, x, weight, bias, transpose_y, group, bool(keep_sharded))

    return body
