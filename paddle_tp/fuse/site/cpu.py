"""What PaddleNLP's and PaddleFormers' Trainers need in order to run on a machine without a GPU.

Only `paddle-tp run` applies these, and only where Paddle has no accelerator.
"""

import os
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import paddle

from paddle_tp._overrides import table
from paddle_tp._overrides.rows import around
from paddle_tp._paddle.groups import hybrid_group
from paddle_tp._paddle.modes import device_type
from paddle_tp._paddle.wrappers import configure_pipeline
from paddle_tp._undo import UndoLog, swapped
from paddle_tp.comm.startup import init

# The keyword of `init`, and its names in PaddleNLP's and PaddleFormers' TrainingArguments.
_DEGREES = (
    ("tensor", "tensor_parallel_degree", "tensor_model_parallel_size"),
    ("pipeline", "pipeline_parallel_degree", "pipeline_model_parallel_size"),
    ("sharding", "sharding_parallel_degree", "sharding_parallel_size"),
)


def has_only_cpus() -> bool:
    return device_type() == "cpu" and not paddle.is_compiled_with_cuda()


def repair_launcher(module: ModuleType) -> None:
    """The CLI starts one rank for each visible GPU, and fails if there is none."""
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    os.environ.setdefault("PADDLE_DISTRI_BACKEND", "gloo")
    if os.environ.get("NNODES", "1") == "1":
        os.environ.setdefault("POD_IP", "127.0.0.1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def repair_trainer(module: ModuleType) -> None:
    table.CPU_DEVICE_CALLS.replace(
        lambda stock: lambda device=None: None, lambda stock: lambda x, *args, **kwargs: x
    )
    log = UndoLog()
    for owner, name in table.CPU_TRAINER.sites(module.__name__):
        if name == "GPTModel":  # evaluating a LoRA model asks for it, even without PaddleFleet
            log.set(owner, name, getattr(owner, name, None) or type(name, (), {}))
        elif hasattr(owner, name):
            guard = _start_fleet if name == "__post_init__" else _wrap_optimizer
            log.set(owner, name, around(guard)(getattr(owner, name)))


def _start_fleet(stock: Callable[..., None], arguments: Any) -> None:
    given = vars(arguments)
    degrees: dict[str, Any] = {
        key: max(1, *(given.get(name, 1) for name in names)) for key, *names in _DEGREES
    }
    if max(degrees.values()) > 1 and hybrid_group() is None:
        init(**degrees)
    stock(arguments)
    if degrees["pipeline"] > 1:  # TrainingArguments leaves a running fleet alone
        size = arguments.per_device_train_batch_size
        # PaddleFormers' Trainer always divides the gradients itself, and PaddleNLP's if asked to.
        asked = "enable_delay_scale_loss" in (given.get("pipeline_parallel_config") or "")
        divides = asked or "pipeline_model_parallel_size" in given
        configure_pipeline(arguments.gradient_accumulation_steps, size, divides)


def _wrap_optimizer(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """To log the gradient norm on ranks, PaddleFormers looks inside its optimizer's wrapper.

    Only `amp_master_grad` adds that wrapper, and a CPU must leave it off.
    """
    own = trainer.optimizer
    wrapper = own if hasattr(own, "_inner_opt") else SimpleNamespace(_inner_opt=own)
    with swapped(trainer, optimizer=wrapper):
        return stock(trainer, *args, **kwargs)


def repair_dpo(module: ModuleType) -> None:
    def wrap_reference(stock: Callable[..., Any], trainer: Any, model: Any) -> Any:
        return model if hybrid_group() is None else stock(trainer, model)

    table.CPU_DPO.replace(around(wrap_reference))
