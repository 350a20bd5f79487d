"""Random heads, their shards, and the comparison of a run with the float64 reference."""

from dataclasses import dataclass, field, replace

import numpy as np
import paddle
import torch

import paddle_tp as tp
from support import reference

# Of the largest expected entry. Half precision is computed in float32 and rounded once.
TOLERANCE = {"float64": 1e-11, "float32": 2e-5, "float16": 2**-10, "bfloat16": 2**-7}
NAMES = ("hidden", "weight", "bias")


def rounded(array, dtype):
    return torch.tensor(array).to(getattr(torch, dtype)).double().numpy()


def tensor(array, dtype="float32", trainable=False, strided=False):
    if array is None:
        return None
    array = np.array(array, order="C")
    if array.dtype.kind == "f":
        wide = paddle.to_tensor(array.astype("float64" if dtype == "float64" else "float32"))
        result = wide.astype(dtype)
    else:
        result = paddle.to_tensor(array)
    if strided and array.size and array.ndim:
        if array.ndim == 2 and strided == "transposed":
            result = result.t().contiguous().t()
        else:
            result = paddle.stack([paddle.zeros_like(result), result], -1)[..., 1]
    result.stop_gradient = not trainable
    return result


def numbers(x):
    if 0 in x.shape:
        return np.zeros(x.shape)
    return x.detach().astype("float64" if x.dtype == paddle.float64 else "float32").numpy()


def assert_close(actual, expected, tolerance=TOLERANCE["float32"], what="", floor=0.0):
    """`floor` is the size of the terms that `expected` is a sum of, where they may cancel."""
    actual = numbers(actual) if isinstance(actual, paddle.Tensor) else np.asarray(actual)
    expected = np.asarray(expected.detach() if isinstance(expected, torch.Tensor) else expected)
    assert actual.shape == expected.shape, what
    assert np.isfinite(expected).all(), what
    size = max(np.abs(expected).max(initial=0), floor)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * size, err_msg=what)


def rank_and_size(group):
    return (0, 1) if group is None else (group.rank, group.nranks)


def even_sizes(total, group):
    return [len(part) for part in np.array_split(np.arange(total), rank_and_size(group)[1])]


def random_sizes(rng, total, group):
    """Any sizes, empty ones included."""
    cuts = np.sort(rng.integers(0, total + 1, rank_and_size(group)[1] - 1))
    return np.diff([0, *cuts, total]).tolist()


def own(array, axis, sizes, group):
    return np.split(array, np.cumsum(sizes)[:-1], axis)[rank_and_size(group)[0]]


@dataclass(frozen=True)
class Case:
    """Dense float64 values, and how to hand them to the package."""

    hidden: np.ndarray
    weight: np.ndarray  # [H, V]
    bias: np.ndarray | None
    labels: np.ndarray
    options: dict = field(default_factory=dict)
    dtype: str = "float32"
    weight_dtype: str | None = None
    trainable: tuple = NAMES
    padding: int = 0  # columns of NaN after the vocabulary
    sizes: list | None = None  # of the ranks' shards, padding included
    slices: list | None = None  # of the ranks' hidden states, under sequence parallelism
    strided: bool | str = False

    def but(self, **changes):
        own_fields = {name: changes.pop(name) for name in set(changes) & set(vars(self))}
        return replace(self, **({"options": self.options | changes} | own_fields))

    @property
    def dtypes(self):
        return self.dtype, self.weight_dtype or self.dtype, self.weight_dtype or self.dtype

    @property
    def multiplies_bfloat16(self):
        """The CPU kernel may, and then rounds a float32 weight and the logits' gradient."""
        return self.dtype == "bfloat16" and self.options.get("backend") in (None, "cpu")

    def dense(self):
        dtypes = self.dtypes
        if self.multiplies_bfloat16:
            dtypes = "bfloat16", "bfloat16", dtypes[2]
        return [
            None if x is None else reference.leaf(rounded(x, dtype))
            for x, dtype in zip((self.hidden, self.weight, self.bias), dtypes, strict=True)
        ]

    def scores(self, dense):
        return reference.scores(
            *dense, self.options.get("softcap"), self.options.get("temperature", 1.0)
        )

    def shard(self, arrays, group, fill):
        """This rank's part of (hidden, weight, bias), or of their gradients."""
        hidden, *columns = arrays
        sizes = self.sizes or even_sizes(self.weight.shape[1] + self.padding, group)
        for i, x in enumerate(columns):
            if x is not None:
                padding = np.full((*x.shape[:-1], self.padding), fill)
                columns[i] = own(np.concatenate([x, padding], -1), -1, sizes, group)
        if self.options.get("transpose_y"):
            columns[0] = columns[0].T
        if self.options.get("sequence_parallel"):
            hidden = own(hidden, 0, self.slices or even_sizes(len(hidden), group), group)
        return [hidden, *columns]

    def tensors(self, group):
        dense = [None if x is None else x.detach().numpy() for x in self.dense()]
        return [
            tensor(x, dtype, name in self.trainable, self.strided)
            for x, dtype, name in zip(
                self.shard(dense, group, np.nan), self.dtypes, NAMES, strict=True
            )
        ]

    def keywords(self, group):
        keywords = {
            name: tensor(value, "float64") if isinstance(value, np.ndarray) else value
            for name, value in self.options.items()
        }
        if self.padding:
            keywords["vocab_size"] = self.weight.shape[1]
        return keywords | {"group": group}

    def compare(self, actual, expected, tensors, dense, group, upstream=None, slack=1, terms=1e-2):
        """Hold a result and, after backward, its gradients against the reference's.

        Where a softmax is sure, a gradient is the difference of two nearly equal `terms`, such as
        p and 1, and only as exact as they are.
        """
        exact = TOLERANCE["float64" if self.dtype == "float64" else "float32"] * slack
        assert actual.dtype == (paddle.float64 if self.dtype == "float64" else paddle.float32)
        assert_close(actual, expected, exact, "result", floor=1)
        if not any(x is not None and not x.stop_gradient for x in tensors):
            assert actual.stop_gradient
            return
        if upstream is None:
            upstream = np.random.default_rng(1).uniform(0.5, 2, actual.shape)
        actual.backward(tensor(upstream, "float64").astype(actual.dtype))
        expected.backward(torch.tensor(upstream))
        whole = [None if x is None else reference.gradient(x) for x in dense]
        parts = zip(NAMES, self.dtypes, tensors, self.shard(whole, group, 0.0), whole, strict=True)
        for name, dtype, x, part, everything in parts:
            if x is None or not part.size:
                continue
            if name not in self.trainable:
                assert x.grad is None, name
                continue
            assert x.grad.dtype == x.dtype, name
            floor = max(np.abs(everything).max(), terms if everything.any() else 0)
            if self.multiplies_bfloat16 and name == "weight":
                dtype = "bfloat16"
            assert_close(x.grad, part, max(TOLERANCE[dtype], exact), name, floor)


def random_head(tokens=(37,), hidden=24, vocab=33, seed=0, bias_scale=5.0, scale=1.0, **changes):
    """Logits have a deviation of `scale`, before the bias. A fifth of the labels are ignored."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, vocab, tokens)
    return Case(
        rng.normal(size=(*tokens, hidden)),
        rng.normal(size=(hidden, vocab)) * scale / hidden**0.5,
        rng.normal(size=vocab) * bias_scale,
        np.where(rng.random(tokens) < 0.2, -100, labels),
    ).but(**changes)


def random_case(seed, group, dtypes=tuple(TOLERANCE)):
    """Random shapes, strides, dtypes, shards and frozen inputs, and the options all losses share.

    Returns the case, its generator, and by how much large logits widen float32's rounding.
    """
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    tokens = pick((1,), (23,), (3, 7), (2, 1, 5), (70,))
    vocab, padding = pick(1, 2, 7, 33, 130, 513, 1100), pick(0, 0, 3, 40)
    dtype, large = pick(*dtypes), rng.random() < 0.25
    case = random_head(tokens, pick(1, 5, 24), vocab, seed, scale=60 if large else 1).but(
        dtype=dtype,
        weight_dtype=pick(None, "float32") if dtype != "float64" else None,
        trainable=tuple(name for name in NAMES if rng.random() < 0.75),
        padding=padding,
        sizes=pick(None, random_sizes(rng, vocab + padding, group)),
        strided=pick(False, False, True, "transposed"),
        transpose_y=pick(False, True),
        chunk_size=pick(None, 3, 16),
        token_weight=pick(None, rng.uniform(0.2, 2, tokens) * (rng.random(tokens) < 0.8)),
        shift=pick(False, True),
        softcap=pick(None, None, 3.0, 30.0),
        temperature=pick(1.0, 1.0, 0.7, 2.0),
    )
    if rng.random() < 0.3:
        case = case.but(bias=None)
    if rng.random() < 0.3 and not (case.options["shift"] and len(tokens) > 1):
        case = case.but(sequence_parallel=True, slices=random_sizes(rng, tokens[0], group))
    return case, rng, 10 if large else 1


def run(case, group):
    hidden, weight, bias = tensors = case.tensors(group)
    loss = tp.linear_cross_entropy(
        hidden, weight, tensor(case.labels), bias, **case.keywords(group)
    )
    return loss, tensors


def check_cross_entropy(case, group=None, call=tp.linear_cross_entropy, **comparison):
    tensors, dense = case.tensors(group), case.dense()
    hidden, weight, bias = tensors
    actual = call(hidden, weight, tensor(case.labels), bias, **case.keywords(group))
    expected = reference.cross_entropy(case.scores(dense), case.labels, **case.options)
    case.compare(actual, expected, tensors, dense, group, **comparison)
    return actual


def assert_predicts_a_best_id(prediction, scores, case):
    counts = reference.targets(case.labels, **case.options)[1].numpy() != 0
    ids, s = prediction.numpy(), scores.detach().numpy()
    assert prediction.dtype == paddle.int64
    assert (ids[~counts] == case.options.get("ignore_index", -100)).all()
    chosen = np.take_along_axis(s[counts], ids[counts][:, None], -1)[:, 0]
    assert_close(chosen, s[counts].max(-1), 1e-6, "the predicted id's score", floor=1)


def check_log_probs(case, group=None, used=(1, 1, 1), call=tp.linear_log_probs, slack=1):
    """`used` says which of log_probs, logsumexp and entropy reach the loss."""
    tensors, dense = case.tensors(group), case.dense()
    hidden, weight, bias = tensors
    result = call(hidden, weight, tensor(case.labels), bias, **case.keywords(group))
    scores = case.scores(dense)
    count = 3 if case.options.get("entropy") else 2
    assert (result.entropy is None) == (count == 2)

    assert_predicts_a_best_id(result.prediction, scores, case)

    actual = paddle.stack([result.log_probs, result.logsumexp, result.entropy][:count])
    expected = reference.log_probs(scores, case.labels, **case.options)[:count]
    upstream = (np.random.default_rng(1).normal(size=actual.shape).T * used[:count]).T
    case.compare(actual, expected, tensors, dense, group, upstream, slack)
    return result


def check_distillation(case, teacher, group=None, slack=1):
    """Of the teacher's options, only transpose_y and softcap are its own.

    Unless it has padding or shards of its own, it has the student's.
    """
    shared = {k: v for k, v in case.options.items() if k in ("temperature", "sequence_parallel")}
    if not (teacher.padding or teacher.sizes):
        teacher = teacher.but(padding=case.padding, sizes=case.sizes)
    teacher = teacher.but(slices=case.slices, **shared)
    if teacher.padding:
        case = case.but(vocab_size=case.weight.shape[1])
    tensors, dense, fixed = case.tensors(group), case.dense(), teacher.tensors(group)
    actual = tp.linear_distillation(
        *tensors[:2],
        *fixed[:2],
        labels=tensor(case.labels),
        bias=tensors[2],
        teacher_bias=fixed[2],
        teacher_transpose_y=teacher.options.get("transpose_y", False),
        teacher_softcap=teacher.options.get("softcap"),
        **case.keywords(group),
    )
    pair = case.scores(dense), teacher.scores(teacher.dense()).detach()
    expected = reference.distillation(*pair, case.labels, **case.options)
    # The reverse KL's gradient is p (log p - log q - KL), whose terms are as large as the KL.
    largest = reference.distillation(*pair, case.labels, **case.options | {"reduction": "none"})
    terms = 1e-2 * max(1, 5 * largest.max().item())
    case.compare(actual, expected, tensors, dense, group, slack=slack, terms=terms)
    assert all(x is None or x.grad is None for x in fixed)
