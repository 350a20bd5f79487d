"""Runs a `PipelineLM` on fleet's schedules, with means that are exact over the whole batch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import ParallelMode, fleet
from paddle.distributed.fleet.meta_optimizers import HybridParallelOptimizer
from paddle.distributed.fleet.utils import hybrid_parallel_util

from paddle_tp._checks import integer
from paddle_tp._overrides.pipeline import forget_pipeline_shapes, temporary_strategy, whole_sends
from paddle_tp._paddle.groups import hybrid_group
from paddle_tp._paddle.modes import device_type, dtype_name
from paddle_tp._paddle.optimizers import sharding_reduces_in_backward
from paddle_tp._paddle.tensors import check_tensor, to_host
from paddle_tp.comm.agreement import Agreement, share_objects
from paddle_tp.comm.groups import check_group, stage_group, tensor_parallel_group, world_group
from paddle_tp.comm.unchecked import is_unchecked
from paddle_tp.head.api import count_tokens, linear_cross_entropy
from paddle_tp.head.prepare import Options
from paddle_tp.head.targets import Targets
from paddle_tp.kernels.select import select_backend
from paddle_tp.nn.vocabulary import Head
from paddle_tp.ops.embedding import check_ids
from paddle_tp.pipeline.model import PipelineLM
from paddle_tp.pipeline.stages import is_first_stage, is_last_stage
from paddle_tp.state.drift import raise_drift

# Of the loss's options, those that decide which tokens count, and those that define the model.
_COUNTING = ("ignore_index", "shift", "class_weight")
_SCORING = (
    "ignore_index",
    "shift",
    "softcap",
    "temperature",
    "vocab_size",
    "chunk_size",
    "backend",
    "float32_logits",
)
_SETTLED = ("reduction", "token_weight", "group", "sequence_parallel", "transpose_y", "metrics")


@dataclass(frozen=True)
class Evaluation:
    """Sums over the tokens that count, on all data ranks. Add the results of several batches."""

    loss_sum: float = 0.0  # each token's negative log-probability, times its mask
    weight: float = 0.0  # the summed mask
    tokens: int = 0
    right_tokens: int = 0
    samples: int = 0  # that have a token that counts
    right_samples: int = 0

    def __add__(self, other: "Evaluation") -> "Evaluation":
        return Evaluation(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def loss(self) -> float:
        return self.loss_sum / self.weight if self.weight else 0.0

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 709 else math.exp(self.loss)

    @property
    def token_accuracy(self) -> float:
        return self.right_tokens / max(self.tokens, 1)

    @property
    def sample_accuracy(self) -> float:
        """The share of samples in which every token that counts is right."""
        return self.right_samples / max(self.samples, 1)


class Runner:
    """Trains and evaluates a `PipelineLM` in `micro_batches` equal parts of each batch.

    Every rank calls each method, with its data replica's batch: `ids` for the embedding, and
    `labels` and an optional `loss_mask` of shape [samples, ...]. All three are cut along axis 0.
    `loss_options` are those of `linear_cross_entropy`, such as `shift` or `z_loss`.
    """

    def __init__(self, model: PipelineLM, micro_batches: int = 1, **loss_options: Any) -> None:
        if not isinstance(model, PipelineLM):
            raise TypeError(f"model must be a PipelineLM, got {type(model).__name__}.")
        if hybrid_group().get_sep_parallel_world_size() > 1:
            raise ValueError("A Runner cannot average over fleet's sep_degree, which must be 1.")
        by = "to a Runner, where the Runner and the head settle it"
        # The head runs in mid-schedule, where an error would leave the other stages waiting.
        with Agreement(world_group(), "Runner") as agreement:
            self._options = Options.relayed(linear_cross_entropy, loss_options, _SETTLED, by)
            self._count = integer("micro_batches", micro_batches, minimum=1)
            agreement.same(micro_batches=self._count, **self._options.shared())
            if model.head is not None and (backend := loss_options.get("backend")):
                weight = model.head.weight
                select_backend(backend, dtype_name(weight), device_type(weight))
        self._model, self._loss_options = model, loss_options
        self._engine, hybrid = None, hybrid_group()
        if (stages := stage_group()) is None:
            if tensor_parallel_group() is not None:
                hybrid_parallel_util.broadcast_mp_parameters(model, hybrid)
            if hybrid.get_sharding_parallel_world_size() > 1:
                hybrid_parallel_util.broadcast_sharding_parameters(model, hybrid)
            if hybrid.get_data_parallel_world_size() > 1:
                hybrid_parallel_util.broadcast_dp_parameters(model, hybrid)
            return
        interleaved = model.get_num_virtual_stages() > 1
        if interleaved and self._count % stages.nranks:
            raise ValueError(
                f"An interleaved schedule needs a multiple of its {stages.nranks} stages as "
                f"micro_batches, got {self._count}."
            )
        with temporary_strategy() as strategy:
            # Partial sends join 1 / P of each tensor rank's activations, which may differ.
            strategy.pipeline_configs = {
                "accumulate_steps": self._count,
                "enable_partial_send_recv": False,
            }
            strategy.hybrid_configs["pp_configs"].delay_scale_loss = False
            self._engine = fleet.distributed_model(model)

    def forward_backward(
        self, ids: Tensor, labels: Tensor, loss_mask: Tensor | None = None, scaler: Any = None
    ) -> float:
        """Add the gradients of the batch's mean loss, and return that loss on every rank.

        The mean is over the tokens that count in all micro-batches of all data ranks. The
        gradients are complete, so a plain Paddle optimizer can step. Until they are cleared,
        further calls add to them.
        """
        if hybrid_group().get_sharding_parallel_world_size() > 1 and sharding_reduces_in_backward():
            raise ValueError(
                "With comm_overlap, fleet's sharding optimizer reduces the gradients during "
                "backward, and only once a step: call train_batch."
            )
        loss = self._accumulate("forward_backward", ids, labels, loss_mask, scaler)
        self._average_over_data_ranks()
        return loss

    def train_batch(
        self,
        ids: Tensor,
        labels: Tensor,
        loss_mask: Tensor | None = None,
        *,
        optimizer: Any,
        lr_scheduler: Any = None,
        scaler: Any = None,
    ) -> float:
        """A whole step with `fleet.distributed_optimizer`'s result, which averages and clips."""
        if world_group() and not isinstance(optimizer, HybridParallelOptimizer):
            raise TypeError(
                "train_batch needs the result of fleet.distributed_optimizer. With a plain "
                "optimizer, call forward_backward and step it yourself."
            )
        loss = self._accumulate("train_batch", ids, labels, loss_mask, scaler)
        if hybrid_group().get_parallel_mode() == ParallelMode.DATA_PARALLEL:
            self._average_over_data_ranks()  # there fleet's optimizer leaves it to DataParallel
        if scaler is None:
            optimizer.step()
        else:
            scaler.step(optimizer)
            scaler.update()
        optimizer.clear_grad()
        if lr_scheduler is not None:
            lr_scheduler.step()
        return loss

    @paddle.no_grad()
    def evaluate(self, ids: Tensor, labels: Tensor, loss_mask: Tensor | None = None) -> Evaluation:
        """Forward only, and without logits. The loss is plain: no smoothing, no auxiliary terms."""
        batches, results = self._micro_batches("evaluate", ids, labels, loss_mask), []
        options = self._chosen(_SCORING)

        def objective(head: Head, hidden: Tensor, _: Any, labels: Tensor, mask: Any) -> Tensor:
            scored = head.log_probs(hidden, labels, token_weight=mask, **options)
            tokens = self._targets(labels, mask).read()
            right = to_host(scored.prediction, "int64").reshape(-1)[tokens.rows] == tokens.labels
            sample = tokens.rows // max(math.prod(labels.shape[1:]), 1)
            samples = len(np.unique(sample))
            results.append(
                Evaluation(
                    -float(to_host(scored.log_probs, "float64").sum()),
                    float(tokens.weight.sum()),
                    len(right),
                    int(right.sum()),
                    samples,
                    samples - len(np.unique(sample[~right])),
                )
            )
            return paddle.zeros([], "float32")

        with self._running(objective, training=False):
            if self._engine is not None:
                self._engine.eval_batch(iter(batches), compute_loss=True)
            else:
                for inputs, targets in batches:
                    self._model._on_last_stage(self._model(inputs), targets)
        shared = _from_last_stages(list(vars(sum(results, Evaluation())).values()))
        return sum((Evaluation(*values) for values in shared), Evaluation())

    def _accumulate(
        self, call: str, ids: Tensor, labels: Tensor, mask: Tensor | None, scaler: Any
    ) -> float:
        batches, losses = self._micro_batches(call, ids, labels, mask), []
        scale = count_tokens(labels, token_weight=mask, **self._chosen(_COUNTING)).scale

        def objective(head: Head, hidden: Tensor, extra: Any, labels: Tensor, mask: Any) -> Tensor:
            total = head(hidden, labels, token_weight=mask, reduction="sum", **self._loss_options)
            # Fleet takes the mean over the micro-batches, and then over the data ranks.
            loss = total.astype("float32") * (scale * self._count)
            if extra is not None:
                loss = loss + extra.astype("float32").reshape([])
            losses.append(loss.detach())
            return loss

        with self._running(objective, training=True):
            self._model._forget_second_tied_gradient()
            if self._engine is not None:
                self._engine.set_virtual_pipeline_rank(0)
                self._engine.forward_backward_pipeline(iter(batches), scaler)
            else:
                for inputs, targets in batches:
                    loss = self._model._on_last_stage(self._model(inputs), targets) / self._count
                    (loss if scaler is None else scaler.scale(loss)).backward()
        own = float(to_host(paddle.stack(losses), "float64").mean()) if losses else None
        return float(np.mean(_from_last_stages(own)))

    def _average_over_data_ranks(self) -> None:
        """What earlier calls left is equal on all replicas, so a second average keeps it."""
        hybrid = hybrid_group()
        for group in (hybrid.get_sharding_parallel_group(), hybrid.get_data_parallel_group()):
            if check_group(group) is not None:
                parameters = self._model.parameters()
                hybrid_parallel_util.fused_allreduce_gradients_with_group(parameters, group)

    def _targets(self, labels: Tensor, mask: Tensor | None) -> Targets:
        return self._options.targets(self._loss_options | {"labels": labels, "token_weight": mask})

    def _micro_batches(
        self, call: str, ids: Tensor, labels: Tensor, mask: Tensor | None
    ) -> list[Any]:
        """Checked on all ranks first: an error in mid-schedule would leave stages waiting."""
        model = self._model
        with Agreement(world_group(), f"Runner.{call}", skippable=True):
            raise_drift(model)
            check_tensor("ids", ids, ("int64", "int32"))
            targets = self._targets(labels, mask)
            if labels.ndim < 2 or not labels.size or ids.size != labels.size:
                raise ValueError(
                    f"labels must be [samples, ...], not empty, with one entry for each id; got "
                    f"labels {list(labels.shape)} and ids {list(ids.shape)}."
                )
            for name, x in (("labels", labels), ("ids", ids)):
                if x.shape[0] % self._count:
                    raise ValueError(
                        f"{name} has {x.shape[0]} rows, which {self._count} micro-batches do not "
                        "divide. Pad the batch with samples whose labels are ignored."
                    )
            if is_first_stage() and not is_unchecked():
                check_ids(ids, model.named_parts()["embedding."].num_embeddings, None)
            if is_last_stage() and not is_unchecked():
                vocab = self._options.true_vocabulary(getattr(model.head, "vocab_size", 0))
                targets.check_vocabulary(targets.read(), vocab)
        parts = [
            [None] * self._count if x is None else x.detach().split(self._count)
            for x in (ids, labels, mask)
        ]
        model._record_token_split(parts[0][0])
        return [(inputs, (labels, mask)) for inputs, labels, mask in zip(*parts, strict=True)]

    @contextmanager
    def _running(self, objective: Callable[..., Tensor], training: bool) -> Iterator[None]:
        model = self._model
        modes = [(layer, layer.training) for layer in model.sublayers(include_self=True)]
        (model.train if training else model.eval)()
        model._objective = objective
        if self._engine is not None:
            forget_pipeline_shapes(self._engine)
        try:
            with whole_sends():
                yield
        finally:
            model._objective = None
            for layer, mode in modes:
                layer.training = mode

    def _chosen(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: value for name, value in self._loss_options.items() if name in names}


def _from_last_stages(value: Any) -> list[Any]:
    """One rank's value for each data replica, on all ranks."""
    group = tensor_parallel_group()
    speaks = is_last_stage() and (group is None or group.rank == 0)
    shared = share_objects(value if speaks else None, world_group())
    return [value for value in shared if value is not None]
