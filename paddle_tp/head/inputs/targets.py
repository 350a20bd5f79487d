"""Labels, weights and ids: their checks, and their one copy to the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import dtype_name, without_amp
from paddle_tp._paddle.tensors import FLOATS, INTEGERS, cast, check_tensor, sum_dtype
from paddle_tp.head.inputs.options import Counting, Options
from paddle_tp.head.inputs.tokens import Tokens, select_tokens


@dataclass(frozen=True)
class Targets:
    """What a call is told of its tokens. `ids` move with the labels, but a teacher's do not."""

    labels: Tensor | None = None
    token_weight: Tensor | None = None
    class_weight: Tensor | None = None
    ids: Tensor | None = None
    teacher_log_probs: Tensor | None = None
    needs_labels: bool = True
    needs_teacher: bool = False

    @property
    def ids_name(self) -> str:
        return "teacher_ids" if self.needs_teacher else "ids"

    @property
    def shape(self) -> list[int] | None:
        """That of the per-token results, if these tensors settle it."""
        given = self.token_weight if self.labels is None else self.labels
        if given is None:
            return None if self.ids is None else list(self.ids.shape)[:-1]
        return list(given.shape)

    def check(self) -> None:
        """All that can be checked without the head."""
        if self.labels is not None or self.needs_labels:
            check_tensor("labels", self.labels, INTEGERS)
        if self.token_weight is not None:
            check_tensor("token_weight", self.token_weight, (*FLOATS, *INTEGERS, "bool"))
            if self.labels is not None and not matches(self.token_weight.shape, self.labels.shape):
                raise ValueError(
                    f"token_weight has shape {list(self.token_weight.shape)}; it must have the "
                    f"labels' shape, {list(self.labels.shape)}."
                )
        if self.class_weight is not None:
            check_tensor("class_weight", self.class_weight, FLOATS, ndim=1)
        if self.ids is not None or self.needs_teacher:
            self._check_ids(self.ids, self.teacher_log_probs)

    def _check_ids(self, ids: Tensor, log_probs: Tensor) -> None:
        check_tensor(self.ids_name, ids, INTEGERS)
        shape, tokens = list(ids.shape), self.shape or []
        fits = matches(shape[:-1], tokens)
        if self.needs_teacher:
            check_tensor("teacher_log_probs", log_probs, FLOATS)
            if list(log_probs.shape) != shape:
                raise ValueError(
                    f"teacher_log_probs has shape {list(log_probs.shape)} and teacher_ids {shape}."
                )
            fits |= (len(shape) == 2 and shape[0] == math.prod(tokens)) or [
                *shape[:-1],
                1,
            ] == tokens
        if not (fits and shape and shape[-1]):
            raise ValueError(
                f"{self.ids_name} has shape {shape}; it must have the tokens' shape, {tokens}, "
                "and then an axis of at least one id."
            )

    def check_against(self, name: str, shape: Sequence[int], options: Options) -> None:
        """`shape` is that of the activation called `name`, with all ranks' tokens."""
        own, leading = self.shape, list(shape[:-1])
        shift, sliced = options.counting.shift, options.sharding.sequence_parallel
        if sliced and shift and len(leading) > 1:
            raise ValueError(
                f"shift=True moves along the last label axis, but with sequence_parallel=True "
                f"{name} {list(shape)} has time on axis 0. Shift the labels yourself."
            )
        if own is not None and not _fits(own, leading, shift, sliced):
            given = next(n for n in ("labels", "token_weight", "ids") if vars(self)[n] is not None)
            raise ValueError(
                f"{self.ids_name if given == 'ids' else given} has shape "
                f"{list(vars(self)[given].shape)}, but {'the gathered ' if sliced else ''}{name} "
                f"has shape {list(shape)}, which asks for {leading}."
            )

    def check_vocabulary(self, tokens: Tokens | None, vocab: int, ignore_index: int) -> None:
        """`tokens` is None in a static graph, which knows no values."""
        if tokens is not None:
            tokens.check_labels(vocab, ignore_index)
            tokens.check_ids(self.ids_name, vocab, ignore_index)
        if self.class_weight is not None and self.class_weight.shape[0] != vocab:
            raise ValueError(
                f"class_weight has {self.class_weight.shape[0]} entries; it must cover the whole "
                f"true vocabulary, {vocab}, on every rank."
            )

    @property
    def tensors(self) -> list[Tensor | None]:
        return [self.labels, self.token_weight, self.class_weight, self.ids, self.teacher_log_probs]

    def read(self, counting: Counting) -> Tokens:
        """The tokens that count, for targets that have a `shape`."""
        return self.select(read_together(self.tensors), self.shape or [], counting)

    def select(
        self, arrays: Sequence[np.ndarray | None], shape: Sequence[int], counting: Counting
    ) -> Tokens:
        """The tokens that count, from the host's copies of `tensors`."""
        labels, weight, class_weight, ids, log_probs = arrays
        if counting.shift and not len(shape):
            raise ValueError("shift=True needs labels with at least one axis, got a scalar.")
        ignore_index = None if labels is None else counting.ignore_index
        labels = np.zeros(shape, np.int64) if labels is None else labels
        weight = None if weight is None else weight.astype(np.float64)
        tokens = select_tokens(labels, weight, ignore_index, counting.shift)
        if class_weight is not None:
            if (bad := class_weight[~(np.isfinite(class_weight) & (class_weight >= 0))]).size:
                raise ValueError(
                    f"class_weight holds {bad[0]}; it must be finite and not negative."
                )
            tokens = replace(tokens, class_weight=class_weight.astype(np.float64))
        if ids is None:
            return tokens
        ids = ids.reshape(-1, ids.shape[-1])
        if log_probs is None:
            return replace(tokens, ids=ids[tokens.rows + counting.shift])
        return tokens.with_teacher(ids, log_probs.reshape(ids.shape), counting.ignore_index)


def read_together(tensors: Sequence[Tensor | None]) -> list[np.ndarray | None]:
    """Integers as int64 and the rest as floats, in one copy, since each one stalls a GPU."""
    arrays: list[np.ndarray | None] = []
    parts = []
    with without_amp():
        for x in tensors:
            if x is None:
                arrays.append(None)
                continue
            dtype = "int64" if dtype_name(x) in INTEGERS else sum_dtype(dtype_name(x))
            arrays.append(np.empty(x.shape, dtype))
            if 0 not in x.shape:
                parts.append(cast(x.detach(), dtype).reshape([-1]).contiguous())
        words = _read_words(parts) if parts else np.zeros(0)
    for array in arrays:
        if array is not None and array.size:
            own = array.reshape(-1).view(np.int32)
            own[:], words = words[: own.size], words[own.size :]
    return arrays


def _read_words(parts: Sequence[Tensor]) -> np.ndarray:
    """Their bits, end to end, as int32. Where Paddle's views are switched off, each is a copy."""
    flag = "FLAGS_use_stride_kernel"
    if len(parts) == 1 or not paddle.get_flags(flag)[flag]:
        return np.concatenate([part.numpy().view(np.int32) for part in parts])
    # A view in another dtype misplaces the start of a slice, so it is taken of a copy.
    return paddle.concat([part.clone().view("int32") for part in parts]).numpy()


def matches(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Equal, apart from the sizes that a static graph does not know."""
    return len(shape) == len(other) and all(
        a == b or -1 in (a, b) for a, b in zip(shape, other, strict=True)
    )


def _fits(labels: list[int], leading: list[int], shift: bool, sliced: bool) -> bool:
    """Flat hidden states take labels of any shape, and labels may end in an axis of size 1."""
    if matches(labels, leading):
        return True
    if len(leading) == 1 and (-1 in (*labels, *leading) or math.prod(labels) == leading[0]):
        return not (shift and labels[1:] == [1])
    return matches(labels, [*leading, 1]) and not (shift or sliced)
