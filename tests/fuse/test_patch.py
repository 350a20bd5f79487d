"""`patch` on models of no library. The unpatched model is the reference."""

import copy
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from paddle._C_ops import sigmoid
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional as F
from scipy.special import log_softmax

import paddle_tp as tp
from paddle_tp.fuse.fusion import unfuse
from paddle_tp.fuse.patching import fuse_by_default, unfuse_default, unfused, unrecorded
from paddle_tp.head.loop import ChunkLoop
from support.plain_model import Plain, masked_mean, through, token_losses
from support.steps import (
    HIDDEN,
    LENGTH,
    VOCAB,
    assert_patch_matches,
    assert_same,
    batch,
    no_logits,
    patched,
    randomise,
    step,
    wholly_fused,
)

WEIGHTS = np.linspace(0.5, 3, VOCAB, dtype="float32")
BANNED = np.where(np.arange(VOCAB) % 3, 0, -np.inf).astype("float32")


def test_the_loss_is_the_float64_one():
    model, inputs = Plain(), batch()
    logits, labels = model(inputs["input_ids"]).numpy().astype("float64"), inputs["labels"].numpy()
    each = -np.take_along_axis(log_softmax(logits, -1), labels.clip(0)[..., None], -1)
    with wholly_fused(model), no_logits(model.lm_head):
        loss, logits = model(**inputs)
    assert logits is None and float(loss) == pytest.approx(each[labels >= 0].mean(), rel=1e-6)


CHANGES = {
    "reshape": lambda m, z: z.reshape([-1, VOCAB]).reshape((3, LENGTH, -1)).reshape([0, 0, VOCAB]),
    "functions": lambda m, z: paddle.cast(paddle.reshape(z, z.shape), "float32").contiguous(),
    "flatten": lambda m, z: z.flatten(0, 1).unsqueeze(0).squeeze(0).reshape(z.shape),
    "transpose": lambda m, z: paddle.transpose(z.transpose([2, 0, 1]), perm=[1, 2, 0]),
    "index": lambda m, z: z[:, ::-1][..., :, :][[2, 0, 1][0] :: -1, :, :],
    "gather": lambda m, z: paddle.gather(z, paddle.arange(LENGTH).flip(0), axis=1),
    "slice": lambda m, z: z.slice([1], [0], [LENGTH]),
    "bias": lambda m, z: m.offset + z + m.offset.reshape([1, 1, -1]),
    "scale": lambda m, z: paddle.add(0.5 * z * 3 / 2, m.offset),
    "learnt scale": lambda m, z: z * m.gain / (m.gain + 1),
    "softcap": lambda m, z: 0.7 * paddle.tanh(z / 0.7),
    "tanh": lambda m, z: (z * 2).tanh() * 5 / 3,
    "paddle.flatten": lambda m, z: paddle.flatten(z, 0, 1).reshape(z.shape),
    "flatten by keywords": lambda m, z: paddle.flatten(x=z, stop_axis=-2).view(z.shape),
    "flatten as in torch": lambda m, z: paddle.view(z.flatten(end_dim=1), z.shape),
    "Flatten": lambda m, z: paddle.nn.Flatten(0, 1)(z).reshape([3, LENGTH, -1]),
    "flatten in place": lambda m, z: (z.flatten_(0, 1), z.reshape([3, LENGTH, VOCAB]))[1],
    "NumPy scalars": lambda m, z: np.float64(2) * z * np.float32(0.75) / np.int64(3),
    "a mask before a softcap": lambda m, z: 2 * paddle.tanh((z + paddle.to_tensor(BANNED)) / 2),
    "float64": lambda m, z: z.astype("float64").astype("float32"),
    "to": lambda m, z: z.to("float64").to(z.device).to(dtype=m.offset.dtype),
    "descriptions": lambda m, z: z * (int(z.numel()) / 999 + z.is_floating_point() + z.is_cuda),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_known_change_is_fused(name):
    assert_patch_matches(through(CHANGES[name]), batch())


def lora(model, hidden, labels):
    logits = model.lm_head(hidden)
    logits += hidden @ model.up.weight[:, :3] @ model.embedding.weight[:, :3].T * 0.5
    return masked_mean(logits, labels)


def two_losses(model, hidden, labels):
    logits = model.lm_head(hidden)
    ahead = masked_mean(model.lm_head(hidden[:, :-1] * 2), labels[:, 1:])
    return masked_mean(logits, labels) + 0.3 * ahead + masked_mean(logits[:, 2:], labels[:, 2:])


def padded(model, hidden, labels):
    return masked_mean(model.lm_head(hidden)[..., :40], labels.clip(max=39))


COMPUTATIONS = {
    "tied": lambda m, h, y: masked_mean(paddle.matmul(h, m.embedding.weight, transpose_y=True), y),
    "tied, by .T": lambda m, h, y: masked_mean(h @ m.embedding.weight.T, y),
    "classes first": lambda m, h, y: F.cross_entropy(m.lm_head(h).transpose([0, 2, 1]), y, axis=1),
    "masked rows": lambda m, h, y: F.cross_entropy(m.lm_head(h)[y >= 0], y[y >= 0]),
    "recomputed loss": lambda m, h, y: recompute(masked_mean, m.lm_head(h), y),
    "non-reentrant": lambda m, h, y: recompute(masked_mean, m.lm_head(h), y, use_reentrant=False),
    "by sequence": lambda m, h, y: token_losses(m.lm_head(h), y).sum(1).square().mean(),
    "detached": lambda m, h, y: masked_mean(m.lm_head(h).detach(), y) * m.gain.sum(),
    "row by row": lambda m, h, y: sum(map(masked_mean, m.lm_head(h), y)),
    "softmax_with_cross_entropy": lambda m, h, y: F.softmax_with_cross_entropy(
        m.lm_head(h), y[..., None]
    ).mean(),
    "lora": lora,
    "two losses": two_losses,
    "padded": padded,
}


@pytest.mark.parametrize("name", COMPUTATIONS)
def test_a_known_computation_is_fused(name):
    assert_patch_matches(Plain(COMPUTATIONS[name]), batch())


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("ignore_index", "smoothing"), [(-100, 0), (5, 0), (-100, 0.2)])
def test_the_losss_own_settings_count(ignore_index, smoothing, weighted, reduction):
    weight = paddle.to_tensor(WEIGHTS) if weighted else None
    loss = paddle.nn.CrossEntropyLoss(weight, ignore_index, reduction, label_smoothing=smoothing)
    model = through(lambda m, z: z, lambda z, y: loss(z, y).square().sum())
    assert_patch_matches(model, batch(ignore_index=7 if smoothing else ignore_index))


def test_an_mlp_as_wide_as_the_vocabulary_does_no_harm():
    assert_patch_matches(Plain(inner=VOCAB), batch())


def test_a_view_made_without_grad_has_none():
    def change(model, logits):
        with paddle.no_grad():
            return logits * 2

    assert_patch_matches(
        Plain(lambda m, h, y: masked_mean(change(m, m.lm_head(h)), y) + h.sum()), batch()
    )


UNCHANGED = {
    "astype": lambda z: z.astype("float32"),
    "cast": lambda z: z.cast("float32"),
    "to": lambda z: z.to("float32"),
    "contiguous": lambda z: z.contiguous(),
    "reshape": lambda z: z.reshape(z.shape),
    "index": lambda z: z[:],
    "in place": lambda z: z.flatten_(0, 1),
}


@pytest.mark.parametrize("name", UNCHANGED)
@pytest.mark.filterwarnings("ignore:paddle_tp.patch")
def test_what_returns_its_input_under_no_grad_keeps_the_gradient(name):
    def compute(model, hidden, labels):
        z = paddle.no_grad()(UNCHANGED[name])(model.lm_head(hidden))
        return masked_mean(z, labels.reshape(z.shape[:-1])) + hidden.sum()

    expected = step(model := Plain(compute), batch())
    with patched(model):
        assert_same(step(model, batch()), expected)


ALIASES = UNCHANGED | {"detach": lambda z: z.detach(), "ellipsis": lambda z: z[...]}


@pytest.mark.parametrize("name", ALIASES)
@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.filterwarnings("ignore:paddle_tp.patch")
def test_a_reshape_in_place_reaches_every_name_of_the_logits(name, changed):
    def compute(model, hidden, labels):
        pair = [z := model.lm_head(hidden), ALIASES[name](z)]
        pair[changed].reshape_([1, 1, -1, VOCAB])
        z = pair[1 - changed]
        return masked_mean(z, labels.reshape(z.shape[:-1])) * z.ndim + hidden.sum()

    expected = step(model := Plain(compute), batch())
    with patched(model):
        assert_same(step(model, batch()), expected)


class Doubled(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 7


def banned(model, logits):
    view = logits.reshape([-1, VOCAB]) * 1
    logits[:, :, 0] = -5.0
    return logits + view.reshape(logits.shape)


def hooked(model, logits):
    logits.register_hook(lambda gradient: gradient * 3)
    return logits


def reused_list(model, logits):
    order = [1, 0, 2]
    swapped = logits.transpose(order)
    order.sort()
    return swapped.sin().transpose([1, 0, 2])


UNKNOWN = {
    "sin": lambda m, z: paddle.sin(z),
    "softmax": lambda m, z: F.softmax(z),
    "concat": lambda m, z: paddle.concat([z[:, :2], z[:, 2:] * 2], 1),
    "negative": lambda m, z: z * -1,
    "a tiny scale": lambda m, z: z * 1e-20 + m.offset,
    "Tensor": lambda m, z: z + paddle.Tensor(z).detach(),
    "by token": lambda m, z: paddle.arange(LENGTH).astype("float32")[:, None] * z,
    "minus": lambda m, z: m.offset - z,
    "bias after a cap": lambda m, z: z.tanh() + m.offset,
    "across the vocabulary": lambda m, z: z.reshape([3, -1]).flip(1).reshape(z.shape),
    "vocabulary index": lambda m, z: z[..., ::-1],
    "PyLayer": lambda m, z: Doubled.apply(z),
    "recompute": lambda m, z: recompute(lambda x: x.sin(), z),
    "in place": banned,
    "gradient hook": hooked,
    "Categorical": lambda m, z: z * paddle.distribution.Categorical(z).entropy()[..., None],
    "an imported kernel": lambda m, z: sigmoid(z),
    "a list that changes": reused_list,
}


def assert_honoured(model, words, inputs=None):
    inputs = inputs or batch()
    expected = step(model, inputs)
    with patched(model) as handle, pytest.warns(UserWarning, match=words) as caught:
        for _ in range(2):
            assert_same(step(model, inputs), expected)
    assert len(caught) == 1 and "full logits were made" in str(handle)


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_change_gets_real_logits_and_one_warning(name):
    assert_honoured(through(UNKNOWN[name]), r"paddle_tp\.patch: in Plain.* the model applies")


def test_logits_that_are_needed_after_the_loss_are_made():
    def z_loss(logits, labels):
        return masked_mean(logits, labels) + paddle.logsumexp(logits, -1).square().mean()

    assert_honoured(through(lambda m, z: z, z_loss), "logsumexp")


def test_soft_labels_get_real_logits():
    def soft(logits, labels):
        return F.cross_entropy(logits, F.one_hot(labels.clip(0), VOCAB) / 2, soft_label=True)

    assert_honoured(through(lambda m, z: z, soft), "cross entropy that cannot be fused")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_head_inside_recompute_keeps_its_gradients(reentrant):
    model = Plain(lambda m, h, y: masked_mean(recompute(m.lm_head, h, use_reentrant=reentrant), y))
    assert_honoured(model, "do not come straight from a matmul")


@pytest.mark.parametrize("before", [False, True])
def test_hooks_and_replaced_forwards_are_honoured(before):
    def meddle(model):
        head, whole = model.lm_head.forward, model.forward
        model.lm_head.forward = lambda hidden: head(hidden) + model.offset
        model.lm_head.register_forward_post_hook(
            lambda layer, inputs, z: z * 3 if isinstance(z, paddle.Tensor) else z
        )
        model.forward = lambda **inputs: (*(out := whole(**inputs)), out[1].square().mean())
        model.register_forward_post_hook(lambda layer, x, out: out[0] + out[2] + out[1].max())
        return model

    expected, model = step(meddle(Plain()), batch()), meddle(Plain()) if before else Plain()
    with patched(model), pytest.warns(UserWarning, match="square"):
        assert_same(step(model if before else meddle(model), batch()), expected)
    assert_same(step(model, batch()), expected, tolerance=0)


WRITES = {
    "set_value": lambda x, value: x.set_value(value),
    "copy_": lambda x, value: x.copy_(value, False),
    "data": lambda x, value: setattr(x, "data", value),
    "assign": lambda x, value: paddle.assign(value, x),
    "a view": lambda x, value: x[:].copy_(value, False),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_teacher_whose_weights_are_swapped_in_keeps_them(name):
    def compute(model, hidden, labels):
        weight = model.lm_head.weight
        with paddle.no_grad():
            own = weight.clone()
            WRITES[name](weight, own * 3)
            teacher = model.lm_head(hidden) / 2
            WRITES[name](weight, own)
        return masked_mean(model.lm_head(hidden), labels) * masked_mean(teacher, labels)

    assert_honoured(Plain(compute), "in-place change")


def frozen_meanwhile(model, hidden, labels):
    model.lm_head.weight.stop_gradient = True
    logits = model.lm_head(hidden)
    model.lm_head.weight.stop_gradient = False
    return masked_mean(logits, labels) + masked_mean(model.lm_head(hidden * 2), labels)


def reused_index(model, hidden, labels):
    with paddle.no_grad():
        index = paddle.arange(LENGTH)
        logits = model.lm_head(hidden).index_select(index, 1)
        index[0] = 3
    return masked_mean(-logits, labels) * hidden.sum()


def in_a_thread(model, hidden, labels):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(masked_mean, model.lm_head(hidden), labels).result()


@pytest.mark.parametrize(
    ("compute", "words"), [(frozen_meanwhile, "stop_gradient"), (reused_index, "in-place change")]
)
def test_logits_are_those_of_the_moment_of_their_matmul(compute, words):
    assert_honoured(Plain(compute), words)


def test_a_loss_in_another_thread_gets_real_logits():
    model = Plain(in_a_thread)
    expected = step(model, batch())
    with patched(model):
        assert_same(step(model, batch()), expected)


RAW = {"sine": paddle._C_ops.sin, "scale": paddle._C_ops.scale_}  # out of any module's names


def changed_in_place(model, hidden, labels):
    hidden = hidden * 1
    logits = model.lm_head(hidden)
    RAW["scale"](hidden, 2.0, 0.0, True)
    return masked_mean(logits, labels)


def late_hook(model, hidden, labels):
    logits = model.lm_head(hidden)
    return masked_mean(logits, labels), hooked(model, logits)


def late_hook_on_real_logits(model, hidden, labels):
    logits = model.lm_head(hidden)
    return masked_mean(logits, labels), logits.argmax(-1), hooked(model, logits)


def gradient_of_logits(model, hidden, labels):
    z = model.lm_head(hidden)
    return paddle.grad(masked_mean(z, labels) + z.square().mean(), z)


@pytest.mark.parametrize(
    ("compute", "words"),
    [
        (gradient_of_logits, "paddle.grad"),
        (lambda m, h, y: RAW["sine"](m.lm_head(h)), r"compiled function.*sin\(\)"),
        (changed_in_place, "changed in place"),
        (late_hook, "register_hook"),
        (late_hook_on_real_logits, "register_hook"),
    ],
)
@pytest.mark.filterwarnings("ignore:paddle_tp.patch")
def test_what_cannot_be_honoured_is_an_error_that_names_patch(compute, words):
    model = Plain(compute)
    with patched(model), pytest.raises(TypeError, match=rf"paddle_tp\.patch.*{words}"):
        model(**batch())


def test_calls_without_a_loss_and_evaluation_stay_as_they_were():
    model, inputs = Plain(), batch()
    expected = model(inputs["input_ids"])
    with patched(model) as handle, warnings.catch_warnings():
        warnings.simplefilter("error")
        found = [model(inputs["input_ids"]), model.eval()(**inputs)[1]]
    assert all(type(z) is paddle.Tensor and paddle.equal_all(z, expected) for z in found)
    assert "no loss has reached the patch" in str(handle)


def test_evaluation_can_return_ids_or_nothing():
    model, inputs = Plain().eval(), batch()
    loss, logits = model(**inputs)
    with wholly_fused(model, eval_logits=False):
        assert model(**inputs)[1] is None
    with wholly_fused(model, eval_logits="ids"), no_logits(model.lm_head):
        found, ids = model(**inputs)
    assert paddle.equal_all(ids, logits.argmax(-1))
    assert float(found) == pytest.approx(float(loss), rel=1e-6)


def test_metrics_are_on_the_handle():
    model, inputs = Plain(), batch()
    logits = model(inputs["input_ids"])
    inputs["labels"][:, -3:] = logits.argmax(-1)[:, -3:]
    labels, log_probs = inputs["labels"].numpy(), log_softmax(logits.numpy().astype("float64"), -1)
    expected = step(model, inputs)
    with wholly_fused(model, metrics=True) as handle:
        assert handle.metrics is None
        assert_same(step(model, inputs), expected)
    counts, found = labels >= 0, handle.metrics
    assert int(found.tokens) == counts.sum()
    assert float(found.accuracy) == pytest.approx((log_probs.argmax(-1) == labels)[counts].mean())
    entropy = -(np.exp(log_probs) * log_probs).sum(-1)[counts].mean()
    assert float(found.entropy) == pytest.approx(entropy, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tied", ["evaluate_with_gradients", "evaluate_with_gradients"]),
        ("by sequence", ["evaluate_with_gradients", "differentiate", "evaluate", "differentiate"]),
    ],
)
def test_a_masked_mean_goes_through_the_logits_once(name, expected, monkeypatch):
    """A model that weighs its tokens needs them twice, but makes gradients only once thereafter."""
    model, passes = Plain(COMPUTATIONS[name]), []

    def spy(method):
        return lambda *args: passes.append(method.__name__) or method(*args)

    for method in (ChunkLoop.evaluate, ChunkLoop.evaluate_with_gradients, ChunkLoop.differentiate):
        monkeypatch.setattr(ChunkLoop, method.__name__, spy(method))
    with wholly_fused(model):
        for _ in range(2):
            step(model, batch())
    assert passes == expected


def test_other_threads_get_real_logits_and_interception_ends_with_the_call():
    def snapshot():
        owners = (paddle, F, paddle._C_ops, paddle.Tensor, paddle.autograd.PyLayer)
        return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]

    def compute(model, hidden, labels):
        logits = model.lm_head(hidden)
        for job in (
            lambda: seen.append(model.lm_head(hidden)),
            lambda: seen.append(other(**batch())),
        ):
            (thread := threading.Thread(target=job)).start()
            thread.join()
        return masked_mean(paddle.reshape(logits, logits.shape), labels)

    model, other, seen = Plain(compute), Plain(), []
    before = snapshot()
    with wholly_fused(model), wholly_fused(other):
        model(**batch())
        with pytest.raises(ValueError, match=f"labels holds {VOCAB}"):
            other(batch()["input_ids"], paddle.full([3, LENGTH], VOCAB, "int64"))
        assert snapshot() == before
    assert type(seen[0]) is paddle.Tensor and seen[1][1] is None


def test_a_deep_copy_is_patched_and_has_its_own_weights():
    model = Plain()
    with patched(model):
        twin = randomise(copy.deepcopy(model), seed=1)
    with no_logits(twin.lm_head):
        assert_same(step(twin, batch()), step(randomise(Plain(), seed=1), batch()))


class Doubling:
    def __init__(self, model):
        self.model = model

    def __call__(self, **inputs):
        return 2 * Plain.forward(self.model, **inputs)[0]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_the_patch_and_a_forward_of_its_own(duplicate):
    model = Plain()
    model.forward = Doubling(model)
    expected = float(model(**batch()))
    with patched(model, metrics=True):
        step(model, batch())
        twin = duplicate(model)
    randomise(model, seed=1)
    with no_logits(twin.lm_head):
        assert float(twin(**batch())) == pytest.approx(expected, rel=1e-6)
    unfuse(twin)


def test_a_default_fusion_can_be_taken_back_from_a_copy():
    model = Plain()
    attributes = set(vars(model))
    fuse_by_default(model)
    unfuse_default(twin := copy.deepcopy(model))
    assert set(vars(twin)) == attributes and b"paddle_tp" not in pickle.dumps(twin)
    assert twin(**batch())[1] is not None and model(**batch())[1] is None


def test_calls_can_go_unrecorded_or_unfused():
    model, odd = Plain(), through(UNKNOWN["sin"])
    with patched(model, metrics=True) as handle, patched(odd), warnings.catch_warnings():
        warnings.simplefilter("error")
        with unrecorded(model), unrecorded(odd):
            assert model(**batch())[1] is None and odd(**batch()) > 0
        with unfused(model):
            assert type(model(**batch())[1]) is paddle.Tensor
    assert handle.metrics is None and "no loss has reached the patch" in str(handle)


def test_patch_takes_over_a_default_fusion():
    model = Plain()
    fuse_by_default(model)
    with wholly_fused(model, metrics=True) as handle:
        fuse_by_default(model)
        model(**batch())
    assert handle.metrics is not None and model(**batch())[1] is None


@pytest.mark.slow
@pytest.mark.parametrize("full_graph", [False, True])
def test_a_static_sublayer_keeps_its_gradients(full_graph):
    model = Plain()
    expected = step(model, batch())
    paddle.jit.to_static(model.down, full_graph=full_graph, backend=None)
    with wholly_fused(model):
        assert_same(step(model, batch()), expected)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="found no vocabulary in ReLU"):
        tp.patch(paddle.nn.ReLU())
    with pytest.raises(TypeError, match=r"model must be a paddle\.nn\.Layer"):
        tp.patch("llama")
    with pytest.raises(ValueError, match="sparse_grad must be in"):
        tp.patch(Plain(), sparse_grad=2)
    with pytest.raises(ValueError, match=r"eval_logits.*ids"):
        tp.patch(Plain(), eval_logits="logits")
    for option in ({"eval_logits": False}, {"metrics": True}):
        with pytest.raises(ValueError, match="concerns one model"):
            tp.patch(**option)
    model = paddle.nn.Linear(HIDDEN, VOCAB)
    with patched(model), pytest.raises(ValueError, match="patched already"):
        tp.patch(model)
