"""What PaddleNLP's and PaddleFormers' Trainers need in order to run on a machine without a GPU.

Only `paddle-tp run` applies these, and only where Paddle has no accelerator.
"""

import functools
import os
from types import ModuleType, SimpleNamespace
from typing import Any

import paddle

from paddle_tp._paddle.groups import hybrid_group
from paddle_tp._paddle.modes import device_type
from paddle_tp._paddle.wrappers import set_pipeline_sizes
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
    paddle.device.synchronize = lambda device=None: None  # between accumulated steps
    paddle.Tensor.cuda = lambda self, *args, **kwargs: self  # for inputs and loaded shards
    # Evaluating a LoRA model asks for this class, which is imported only with PaddleFleet.
    vars(module).setdefault("GPTModel", type("GPTModel", (), {}))
    stock = module.TrainingArguments.__post_init__

    @functools.wraps(stock)
    def post_init(arguments: Any) -> None:
        degrees = _degrees(arguments)
        if max(degrees.values()) > 1 and hybrid_group() is None:
            init(**degrees)
        stock(arguments)
        if degrees["pipeline"] > 1:  # TrainingArguments leaves a running fleet alone
            size = arguments.per_device_train_batch_size
            set_pipeline_sizes(arguments.gradient_accumulation_steps, size)

    module.TrainingArguments.__post_init__ = post_init
    if hasattr(module.Trainer, "_wrap_distributed_optimizer"):
        _allow_plain_optimizer(module.Trainer)


def _allow_plain_optimizer(trainer_class: Any) -> None:
    """To log the gradient norm on ranks, PaddleFormers looks inside its optimizer's wrapper.

    Only `amp_master_grad` adds that wrapper, and a CPU must leave it off.
    """
    stock = trainer_class._wrap_distributed_optimizer

    @functools.wraps(stock)
    def wrap(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        own = trainer.optimizer
        if not hasattr(own, "_inner_opt"):
            trainer.optimizer = SimpleNamespace(_inner_opt=own)
        try:
            return stock(trainer, *args, **kwargs)
        finally:
            trainer.optimizer = own

    trainer_class._wrap_distributed_optimizer = wrap


def _degrees(arguments: Any) -> dict[str, Any]:
    given = vars(arguments)
    return {key: max(1, *(given.get(name, 1) for name in names)) for key, *names in _DEGREES}


def repair_dpo(module: ModuleType) -> None:
    """On one rank the Trainer hands its reference model to a fleet that has not been started."""
    stock = module.DPOTrainer._wrap_ref_model

    def wrap_ref_model(trainer: Any, model: Any) -> Any:
        return model if hybrid_group() is None else stock(trainer, model)

    module.DPOTrainer._wrap_ref_model = wrap_ref_model
