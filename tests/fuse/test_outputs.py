"""What a patched call returns and leaves behind. The unpatched twin is the reference."""

import collections
import copy
import dataclasses
import gc
import pickle
import weakref
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

from support.plain_model import Plain, masked_mean
from support.steps import assert_patch_matches, assert_same, batch, gradients, patched, wholly_fused

Pair = collections.namedtuple("Pair", "loss logits")


@dataclasses.dataclass(frozen=True)
class Output:
    loss: object
    logits: object
    terms: list = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "terms", [self.loss])
        object.__setattr__(self, "loss", self.loss + 0.7)


@dataclasses.dataclass
class ModelOutput(collections.OrderedDict):
    loss: object = None
    logits: object = None

    def __post_init__(self):
        self.update(loss=self.loss, logits=self.logits)


def test_returned_objects_keep_their_identity_and_lose_only_consumed_logits():
    identities = []

    def compute(model, hidden, labels):
        z = model.lm_head(hidden)
        loss = masked_mean(z, labels)
        out = {"list": [z], "frozen": Output(loss, z), "both": ModelOutput(loss, z[:, 1:])}
        out["both"].note = "kept"
        identities[:] = map(id, (out, *out.values()))
        out["tuples"] = 1, Pair(loss, z)
        return out

    model = Plain(compute)
    expected = gradients(model, model(**batch())["frozen"].loss)
    with wholly_fused(model):
        out = model(**batch())
    assert list(map(id, (out, *out.values())))[:4] == identities
    assert out["list"] == [None] and out["tuples"][1].logits is out["frozen"].logits is None
    assert out["both"].logits is out["both"]["logits"] is None and out["both"].note == "kept"
    assert out["frozen"].terms[0] is out["tuples"][1].loss
    assert_same(gradients(model, out["frozen"].loss), expected)


def as_attribute(model, z, loss):
    model.last = z
    return loss, lambda: model.last


def in_a_namespace(model, z, loss):
    out = SimpleNamespace(logits=z[:, 1:] * 2)
    return loss, lambda: out.logits


def in_a_kept_output(model, z, loss):
    model.history = [out := {"loss": loss, "logits": z}]
    return loss, lambda: model.history[0]["logits"], out


def as_buffer(model, z, loss):
    model.register_buffer("seen", z.detach())
    return loss, lambda: model.seen


def train_and_read(keep, patch):
    def compute(model, hidden, labels):
        z = model.lm_head(hidden)
        return keep(model, z, masked_mean(z, labels))

    model = Plain(compute)
    if patch:
        with patched(model), pytest.warns(UserWarning, match="full logits were made"):
            loss, read, *_ = model(**batch())
    else:
        loss, read, *_ = model(**batch())
    loss.backward()
    found = {name: p.grad.numpy() for name, p in model.named_parameters() if p.grad is not None}
    paddle.optimizer.SGD(1.0, model.parameters()).step()
    return found | {"loss": loss.numpy(), "logits": F.log_softmax(read()).numpy()}


@pytest.mark.parametrize("keep", [as_attribute, in_a_namespace, in_a_kept_output, as_buffer])
def test_kept_logits_are_those_of_their_matmul_after_a_step(keep):
    assert_same(train_and_read(keep, True), train_and_read(keep, False))


@pytest.mark.parametrize("on_head", [False, True])
def test_logits_that_a_hook_keeps_are_tensors_with_gradients(on_head):
    def run():
        loss = model(**batch())[0]
        z = kept.pop() if on_head else kept.pop()[1]
        copies = [pickle.loads(pickle.dumps(z)), copy.deepcopy(z.detach()), np.asarray(z)]
        assert all(np.array_equal(each, z.numpy()) for each in copies)
        return gradients(model, loss + F.log_softmax(z).square().mean())

    model, kept = Plain(), []
    layer = model.lm_head if on_head else model
    layer.register_forward_post_hook(lambda layer, inputs, output: kept.append(output))
    expected = run()
    with patched(model), pytest.warns(UserWarning, match="a hook keeps them"):
        assert_same(run(), expected)


@pytest.mark.filterwarnings("ignore:paddle_tp.patch")
def test_the_gradient_of_kept_logits_is_whole_or_refused():
    def run(keep):
        hook = model.lm_head.register_forward_post_hook(lambda layer, inputs, z: keep(z))
        loss, z = model(**batch())[0], kept.pop()
        hook.remove()
        return paddle.grad(loss + z.square().mean(), z)[0].numpy()

    model, kept = Plain(), []
    expected = run(kept.append)
    with patched(model):
        with pytest.raises(TypeError, match=r"paddle_tp\.patch.*paddle\.grad.*retain_grads"):
            run(kept.append)
        np.testing.assert_array_equal(run(lambda z: z.retain_grads() or kept.append(z)), expected)


def under_no_grad(model, z, labels):
    with paddle.no_grad():
        model.perplexity = masked_mean(z, labels).exp()


LOGGERS = {
    "no_grad": under_no_grad,
    "detached": lambda model, z, y: setattr(model, "perplexity", masked_mean(z.detach(), y)),
    "a number": lambda model, z, y: setattr(model, "perplexity", float(masked_mean(z, y))),
}


@pytest.mark.parametrize("name", LOGGERS)
@pytest.mark.filterwarnings("ignore:paddle_tp.patch")
def test_a_loss_that_is_only_logged_leaves_the_logits(name):
    def compute(model, hidden, labels):
        z = model.lm_head(hidden)
        LOGGERS[name](model, z, labels)
        return z, hidden.square().mean()

    def run():
        z, penalty = model(**batch())
        return gradients(model, masked_mean(z, batch()["labels"]) + penalty)

    model = Plain(compute)
    expected = run()
    with patched(model):
        assert_same(run(), expected)


@pytest.mark.filterwarnings("ignore:paddle_tp.patch")
def test_the_softmax_of_a_fused_loss_is_returned():
    def compute(model, hidden, labels):
        z = model.lm_head(hidden)
        return F.softmax_with_cross_entropy(z, labels[..., None], return_softmax=True)

    model = Plain(compute)
    expected = model(**batch())[1]
    with patched(model):
        np.testing.assert_array_equal(model(**batch())[1], expected)


def test_a_cycle_among_the_locals_of_forward_does_not_keep_logits():
    def compute(model, hidden, labels):
        cycle = SimpleNamespace(logits=model.lm_head(hidden))
        cycle.itself = cycle
        return masked_mean(cycle.logits, labels)

    gc.disable()
    try:
        assert_patch_matches(Plain(compute), batch())
    finally:
        gc.enable()


def test_a_call_lets_go_of_its_hidden_states_without_a_collection():
    model, seen = Plain(), []
    model.lm_head.register_forward_pre_hook(lambda layer, x: seen.append(weakref.ref(x[0])))
    gc.disable()
    try:
        with wholly_fused(model):
            model(**batch())[0].backward()
            assert seen[0]() is None
    finally:
        gc.enable()


def test_logits_of_a_call_that_failed_are_an_error_that_names_patch():
    model, kept = Plain(lambda m, h, y: kept.append(m.lm_head(h)) or 1 / 0), []
    with patched(model), pytest.raises(ZeroDivisionError):
        model(**batch())
    with pytest.raises(TypeError, match=r"paddle_tp\.patch.*had failed"):
        kept[0].numpy()


def test_a_backward_pass_inside_forward_gets_real_tensors():
    def compute(model, hidden, labels):
        [gradient] = paddle.grad(masked_mean(model.lm_head(hidden), labels), [hidden])
        return masked_mean(model.lm_head(hidden.detach() + gradient), labels)

    assert_patch_matches(Plain(compute), batch())
