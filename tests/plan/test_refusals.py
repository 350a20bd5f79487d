"""What cannot be split raises on every rank, names the layer, and leaves the model as it was."""

import random
from contextlib import contextmanager

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_tp as tp
from paddle_tp.plan import MLP, Attention, Columns, Vocabulary
from paddle_tp.plan.heads import HeadCounts
from support import plain_models as models
from support.plain_models import GPT2, GPT2_PLAN, HIDDEN, Llama, batch, randomised
from support.splits import USUAL_PLAN

pytestmark = pytest.mark.on(2)


def snapshot(model):
    model.clear_gradients(set_to_zero=False)
    model(batch(), batch()).backward()
    layers = [{name: id(x) for name, x in vars(layer).items()} for layer in model.sublayers(True)]
    tensors = [(p.is_distributed, p.tolist(), p.grad.tolist()) for p in model.parameters()]
    return [sorted(names) for names in layers], tensors


@contextmanager
def refused(model, message, kind=ValueError):
    before = snapshot(randomised(model))
    with pytest.raises(kind, match=message):
        yield model
    assert [p.grad.tolist() for p in model.parameters()] == [entry[2] for entry in before[1]]
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({}, "matches nothing"),
        ({"layers.*.mlp": MLP(), "blocks.*": MLP()}, r"'blocks.\*' matches no layer.*layers.\*"),
        ({"mlp": MLP(), "layers.1.*": Attention()}, r"layers.1.mlp \(MLP\).*two styles"),
        ({"mlp": MLP(), "up_proj": Columns()}, "layers.0.mlp.up_proj.*part of layers.0.mlp"),
        ({"mlp": MLP(), "1.self_attn": Attention(q="wq")}, "layers.1.self_attn.*has no wq"),
        ({"self_attn": Attention(head_dim=5)}, "layers.0.self_attn.*heads of size 5"),
        ({"self_attn": Attention(head_dim=2)}, "its num_heads is 9, but its weights imply 18"),
        ({"mlp": MLP(), "norm": Columns()}, r"norm \(Norm\).*only an nn.Linear"),
        ({"norm": Vocabulary()}, r"norm \(Norm\).*2-D parameter"),
        ({"up_proj": Columns(block_size=2)}, "layers.0.mlp.up_proj.*blocks of 2"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value[-12:],
)
def test_a_bad_plan(plan, message):
    with refused(Llama(), message) as model:
        tp.parallelize(model, plan)


@pytest.mark.on(1, 2)
def test_bad_arguments():
    with pytest.raises(ValueError, match=r"none of the usual names in this GPT2.*h\.\*\.attn"):
        tp.parallelize(GPT2(), verify=False)
    with pytest.raises(ValueError, match="needs verify=True"):
        tp.parallelize(Llama(), example=(batch(),), verify=False)
    with pytest.raises(TypeError, match="maps 'mlp' to 'MLP'"):
        tp.parallelize(Llama(), {"mlp": "MLP"})
    with pytest.raises(TypeError, match="example must be a tuple"):
        tp.parallelize(Llama(), example=batch())
    with pytest.raises(TypeError, match="inputs must be a list"):
        MLP(inputs="c_fc")


def test_layers_that_cannot_be_split():
    with refused(Llama(heads=1, key_values=1), "layers.0.self_attn.*without any") as model:
        tp.parallelize(model, USUAL_PLAN)
    with refused(Llama(packing="parts"), "layers.0.self_attn.*parts or by groups") as model:
        tp.parallelize(model, verify=False)
    with pytest.raises(ValueError, match="parallelized already"):
        tp.parallelize(tp.parallelize(model))


@pytest.mark.parametrize("verify", [True, False])
def test_a_block_whose_attention_has_no_style_gets_whole_tokens(verify):
    model, twin = models.with_twin(Llama(blocks=1))
    with pytest.warns(UserWarning, match="Whole tokens go to 1 of layers"):
        tp.parallelize(model, {"mlp": MLP()}, sequence_parallel=True, verify=verify)
    models.assert_same_step(model, twin)


def test_a_weight_that_meets_both_slices_and_whole_tokens():
    model = Llama()
    model.norm.weight = model.layers[1].input_layernorm.weight
    model, twin = models.with_twin(model)
    models.assert_same_step(tp.parallelize(model, sequence_parallel=True), twin)


def test_ranks_that_disagree(group):
    with refused(Llama(), "sequence_parallel must be the same") as model:
        tp.parallelize(model, sequence_parallel=group.rank == 0)
    with refused(Llama(), "'nothing' matches no layer") as model:
        tp.parallelize(model, {"nothing" if group.rank else "mlp": MLP()})


class CentredGradient(nn.Layer):
    """The identity, whose backward pass mixes the features."""

    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        return x - 5 * (mean - mean.detach())


def test_a_wrong_plan_is_refused_at_the_first_layer_that_differs():
    example = {"ids": batch(), "labels": batch()}
    model = Llama(packing="parts")
    with refused(model, r"output of layers.0.self_attn \(Attention\) differs"):
        tp.parallelize(model, {"self_attn": Attention(packing="groups")}, example=example)
    model = GPT2()
    model.h[1].mlp.act = CentredGradient()
    with refused(model, r"gradient of h.1.mlp.c_fc.\w+ differs"):
        tp.parallelize(model, GPT2_PLAN, example=example)


class EvenHeads(models.Attention):
    def forward(self, x, cache=None):
        assert self.q_proj.weight.shape[1] != 3 * self.head_dim, "not with three heads"
        return super().forward(x, cache)


def test_an_error_in_the_layers_code_on_one_rank_reaches_all():
    model = Llama()
    model.layers[1].self_attn = EvenHeads(model.config)
    with refused(model, r"layers.1.self_attn \(EvenHeads\) raised AssertionError: not with three"):
        tp.parallelize(model, USUAL_PLAN)


class Restless(Llama):
    def forward(self, ids, labels=None):
        self.calls += 1 + 0 * paddle.rand([1]) * np.random.rand() * random.random()
        self.steps.add_(paddle.ones([1]))
        return super().forward(ids, labels)


def test_the_example_leaves_gradients_buffers_modes_and_random_states():
    model = randomised(Restless())
    for name in ("calls", "steps"):
        model.register_buffer(name, paddle.zeros([1]))
    model(batch(), batch()).backward()
    model.norm.eval()
    gradients, draws = models.dense_gradients(model), []
    for action in (lambda: None, lambda: tp.parallelize(model, example=(batch(5),))):
        for seed in (paddle.seed, np.random.seed, random.seed):
            seed(0)
        action()
        draws.append((float(paddle.rand([])), np.random.rand(), random.random()))
    assert draws[0] == draws[1]
    assert (model.calls.item(), model.steps.item()) == (1, 1)
    assert model.training and not model.norm.training
    for name, gradient in models.dense_gradients(model).items():
        np.testing.assert_array_equal(gradient, gradients.pop(name))
    assert not gradients


def test_a_split_model_refuses_uses_that_would_be_wrong():
    model = tp.parallelize(Llama(), sequence_parallel=True)
    block, x = model.layers[0], paddle.ones([1, 4, HIDDEN])
    with pytest.raises(RuntimeError, match=r"layers\.0\.mlp\.up_proj, which works only inside"):
        block.mlp.up_proj(x)
    with pytest.raises(RuntimeError, match=r"layers\.0 was used outside"):
        block(x)
    block.mlp.up_proj = models.LoRA(*block.mlp.up_proj.weight.shape)
    with pytest.raises(RuntimeError, match=r"layers\.0\.mlp\.up_proj was replaced"):
        model(batch())


@pytest.mark.on(1)
@pytest.mark.parametrize("packing", ["parts", "groups"])
def test_for_any_counts_each_packed_column_is_stored_once_and_used_by_its_heads(packing):
    for key_values, per_group, ranks in np.ndindex(5, 5, 9):
        if not key_values or not ranks or -(-ranks // key_values) > per_group:
            continue
        heads = HeadCounts(key_values * per_group, key_values, 1)

        def columns(queries, groups, per_group=per_group):
            if packing == "parts":
                return [("q", h) for h in queries] + [(kind, g) for kind in "kv" for g in groups]
            own = [[("q", h) for h in queries if h // per_group == g] for g in groups]
            return [c for g, q in zip(groups, own, strict=True) for c in (*q, ("k", g), ("v", g))]

        dense, stored = columns(range(heads.queries), range(key_values)), []
        for share in heads.shares(ranks):
            used = [c for a, b in heads.packed_features(share, packing) for c in dense[a:b]]
            assert used == columns(range(*share.queries), range(*share.key_values))
            ranges = heads.packed_features(share, packing, share.first)
            stored += [c for a, b in ranges for c in dense[a:b]]
        assert sorted(stored) == sorted(dense)
