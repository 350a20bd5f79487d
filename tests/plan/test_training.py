"""A parallelized model gives the dense model's numbers."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_tp as tp
from paddle_tp.comm import agreement, traffic
from paddle_tp.comm.placement import placement_of
from paddle_tp.ops import embedding, matmul
from paddle_tp.plan import vocabulary
from support import plain_models as models
from support.plain_models import (
    GPT2,
    GPT2_PLAN,
    HIDDEN,
    VOCAB,
    Llama,
    assert_same_gradients,
    assert_same_step,
    assert_trains_alike,
    batch,
    greedy,
    with_twin,
)

either_way = pytest.mark.parametrize("sequence", [False, True], ids=["tensor", "sequence"])


@pytest.fixture
def depth(group):
    """How blocks follow each other does not depend on the ranks, so many ranks get one block."""
    return 1 if group and group.nranks > 2 else 2


def packed(packing):
    styles = {"self_attn": tp.plan.Attention(packing=packing), "mlp": tp.plan.MLP()}
    return styles | dict.fromkeys(["embed_tokens", "lm_head"], tp.plan.Vocabulary())


def split(model, plan=None, sequence=False, **options):
    model, twin = with_twin(model)
    assert tp.parallelize(model, plan, sequence_parallel=sequence, **options) is model
    return model, twin


@pytest.mark.on(1, 2, 3, 4)
@either_way
def test_a_llama_with_9_heads_in_3_groups_trains_and_generates_as_the_dense_one(sequence, depth):
    model, twin = split(Llama(blocks=depth), None, sequence)
    assert_trains_alike(model, twin)
    assert greedy(model, batch(3), cached=True) == greedy(twin, batch(3))


@pytest.mark.on(2, 3, 4)
@either_way
def test_a_gpt2_with_a_plan_trains_and_generates_as_the_dense_one(sequence, depth):
    model, twin = split(GPT2(blocks=depth), GPT2_PLAN, sequence)
    assert_trains_alike(model, twin)
    assert greedy(model, batch(3)) == greedy(twin, batch(3))


@pytest.mark.on(2)
@either_way
def test_without_verification_it_splits_by_the_usual_names_or_the_plan(sequence):
    for dense, plan in ((Llama(extras=not sequence), None), (GPT2(), GPT2_PLAN)):
        model, twin = split(dense, plan, sequence, verify=False)
        assert tp.plan.report(model).share < 0.8 and not tp.plan.report(model).whole_tokens
        assert_same_step(model, twin)


@pytest.mark.on(2, 4)
def test_each_rank_holds_its_share_under_the_dense_names(group):
    model, twin = with_twin(Llama())
    parameters = model.parameters()
    tp.parallelize(model)
    heads, key_values = {2: [(6, 2), (3, 1)], 4: [(2, 1), (1, 1), (3, 1), (3, 1)]}[group.nranks][
        group.rank
    ]
    attention, (start, stop) = model.layers[0].self_attn, tp.shard_range(models.INNER, group)
    assert (attention.num_heads, attention.num_key_value_heads) == (heads, key_values)
    assert attention.num_key_value_groups == heads // key_values
    assert attention.q_proj.weight.shape == [HIDDEN, 4 * heads]
    assert attention.v_proj.weight.shape == [HIDDEN, 4 * key_values]
    assert model.layers[1].mlp.down_proj.weight.shape == [stop - start, HIDDEN]
    assert model.lm_head.weight is model.embed_tokens.weight
    assert model.lm_head.weight.shape[0] == len(range(*tp.shard_range(VOCAB, group)))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    state = tp.nn.dense_state_dict(model)
    assert list(state) == list(model.state_dict()) == list(twin.state_dict())
    for name, value in twin.state_dict().items():
        np.testing.assert_array_equal(state[name].numpy(), value.numpy())


@pytest.mark.on(2)
@pytest.mark.parametrize(
    ("sequence", "packing", "key_values"),
    [
        (False, None, 1),
        (False, "parts", 3),
        (True, None, 3),
        (True, "groups", 3),
        (True, "parts", 1),
        pytest.param(False, "groups", 2, marks=pytest.mark.on(3)),
    ],
)
def test_every_parameter_gets_its_full_gradient(sequence, packing, key_values, depth):
    """With LoRA, biases, a norm of the queries, adapters, and parameters outside the blocks."""
    dense = Llama(
        heads=6, key_values=key_values, packing=packing, extras=True, tied=False, blocks=depth
    )
    if key_values == 3 and packing:  # the example finds the packing
        assert_same_step(*split(dense, None, sequence, example=(batch(4),)))
    else:
        assert_same_step(*split(dense, packed(packing), sequence))


@pytest.mark.on(2)
@pytest.mark.parametrize("packing", [None, "groups"])
def test_fleets_clipping_counts_a_shared_head_once(packing):
    model, twin = split(Llama(heads=4, key_values=1, packing=packing, blocks=1), packed(packing))
    assert_same_step(model, twin)
    clip = nn.ClipGradByGlobalNorm(0.01)
    fleet.distributed_optimizer(
        paddle.optimizer.SGD(0.0, parameters=model.parameters(), grad_clip=clip)
    ).step()
    assert models.gradient_norm(model) == pytest.approx(0.01, rel=1e-4)


@pytest.mark.on(2)
@pytest.mark.parametrize(("sequence", "reentrant"), [(False, True), (True, True), (True, False)])
def test_recompute_keeps_apart_two_lengths_whose_slices_are_alike(sequence, reentrant):
    def loss_of(model, ids):
        return model(ids, ids) + model(ids[:, :7], ids[:, :7])

    assert_same_step(*split(Llama(recompute=reentrant, extras=True), None, sequence), 8, loss_of)


@pytest.mark.on(2)
@either_way
def test_the_collectives_are_megatrons_and_the_host_never_waits(sequence, group, monkeypatch):
    model, twin = split(Llama(blocks=3), None, sequence)
    seen = []
    norm, stock = model.layers[1].input_layernorm, models.Norm.forward
    monkeypatch.setattr(norm, "forward", lambda x: seen.append(x.shape) or stock(norm, x))
    monkeypatch.delattr(agreement, "_exchange")
    monkeypatch.delattr(embedding, "to_host")
    with traffic.recording() as sent, tp.unchecked():
        model(batch()).sum().backward()
    assert seen == [[2, 4 - group.rank if sequence else 7, HIDDEN]]
    kinds = [entry.collective for entry in sent if len(entry.shape) == 3 and HIDDEN in entry.shape]
    counts = [kinds.count(kind) for kind in ("all_reduce", "all_gather", "reduce_scatter")]
    # Backward gathers each layer's input again, which saves keeping it.
    assert counts == ([2, 18 + 2, 12] if sequence else [12 + 2, 0, 0])
    twin(batch()).sum().backward()
    assert_same_gradients(model, twin)


@pytest.mark.on(1, 2)
@pytest.mark.parametrize("tied", [False, True])
def test_the_loss_makes_no_logits(tied, monkeypatch):
    model, twin = split(Llama(tied=tied))
    monkeypatch.delattr(vocabulary, "column_parallel_linear")
    assert_same_step(model, twin)
    assert "fused" in repr(tp.patch(model))


class Flat(nn.Layer):
    """No list of blocks."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCAB, HIDDEN), tp.nn.RMSNorm(HIDDEN)
        self.gains = nn.ParameterList([self.create_parameter([HIDDEN])])
        self.up, self.down = nn.Linear(HIDDEN, 14), nn.Linear(7, HIDDEN)
        self.head, self.temperature = nn.Linear(HIDDEN, VOCAB), self.create_parameter([1])

    def forward(self, ids, labels):
        x = self.norm(self.embed(ids))
        for gain in self.gains:
            gate, value = self.up(x * gain).chunk(2, -1)
        logits = self.head(x + self.down(gate.tanh() * value))
        return models.next_token_loss(logits * self.temperature.exp(), labels)


@pytest.mark.on(2)
@either_way
@pytest.mark.parametrize("whole", [True, False])
def test_single_linears_in_a_model_without_blocks(sequence, whole):
    plan = {
        "embed": tp.plan.Vocabulary(),
        "head": tp.plan.Vocabulary(),
        "up": tp.plan.Columns(gather_output=whole, parts=2),
        "down": tp.plan.Rows(input_is_parallel=not whole),
    }
    assert_same_step(*split(Flat(), plan, sequence, example=(batch(), batch())))


class CappedHead(models.TiedHead):
    def forward(self, x):
        return 30 * (super().forward(x) / 30).tanh()


class OwnLoss(Llama):
    def forward(self, ids, labels):
        x = self.layers[0](self.embed_tokens(ids))
        return tp.linear_cross_entropy(x, self.lm_head.weight, labels, transpose_y=True, shift=True)


@pytest.mark.on(2)
def test_code_that_reads_the_vocabularys_weight_gets_all_of_it():
    capped = Llama(blocks=1)
    capped.lm_head = CappedHead(capped.embed_tokens.weight)
    for model in (capped, OwnLoss(blocks=1)):
        assert_same_step(*split(model, None, True))


@pytest.mark.on(2)
def test_a_head_that_starts_at_zero_keeps_its_cap():
    model, twin = with_twin(Llama(blocks=1))
    for each in (model, twin):
        each.lm_head = CappedHead(each.embed_tokens.weight)
    model.lm_head.weight.set_value(paddle.zeros([VOCAB, HIDDEN]))
    tp.nn.load_dense_state_dict(tp.parallelize(model), twin.state_dict())
    assert_same_step(model, twin)


@pytest.mark.on(2)
@either_way
def test_a_list_serves_as_a_cache_while_gradients_are_on(sequence):
    def loss_of(model, ids):
        caches = [[] for _ in model.layers]
        steps = [model(ids[:, a:b], caches=caches) for a, b in ((0, 3), (3, 4), (4, 5))]
        assert caches[0][0].shape[1] == 5
        return paddle.concat(steps, 1).square().mean()

    model, twin = split(Llama(blocks=1), None, sequence)
    assert_same_step(model, twin, loss_of=loss_of)
    model(batch(), caches=(caches := [[]]))
    with pytest.raises(RuntimeError, match="caller would not see the change"):
        model(batch(), caches=[[x[:, :2] for x in caches[0]]])


class GainForEachBlock(Llama):
    def __init__(self, derive, **settings):
        super().__init__(**settings)
        self.gain, self.derive = self.create_parameter([1]), derive

    def forward(self, ids, labels):
        x = self.embed_tokens(ids)
        for block in self.layers:
            gain = self.derive(self.gain)
            x = recompute(block, x, None, gain) if self.config.recompute else block(x, None, gain)
        return models.next_token_loss(self.lm_head(x), labels)


@pytest.mark.on(2)
@pytest.mark.parametrize("again", [None, True], ids=["once", "recompute"])
def test_a_parameter_that_is_handed_to_each_block_is_summed_once(again):
    for derive in (lambda x: x, lambda x: 2 * x):
        assert_same_step(*split(GainForEachBlock(derive, recompute=again), None, True))


class HalfBlock(models.Block):
    """A CPU has few half-precision kernels, so it widens what ranks do not exchange."""

    def forward(self, x):
        for layer in (self.self_attn, self.mlp):
            x = (x.astype("float32") + layer(x).astype("float32")).astype(x.dtype)
        return x


class HalfLlama(Llama):
    def __init__(self):
        super().__init__(heads=2, key_values=1, packing="parts", tied=False, blocks=0)
        self.layers.extend(HalfBlock(self.config) for _ in range(2))

    def forward(self, ids, labels):
        x = self.embed_tokens(ids)
        for block in self.layers:
            x = block(x)
        return models.next_token_loss(self.lm_head(x).astype("float32"), labels)


@pytest.mark.on(2)
@pytest.mark.parametrize(
    ("sequence", "dtype", "tolerance"), [(False, "bfloat16", 2**-4), (True, "float16", 2**-7)]
)
def test_half_precision(sequence, dtype, tolerance, monkeypatch):
    """Weights, activations between the layers, collectives and gradients have that dtype."""

    def linear(layer, x):
        y = matmul.linear(x, layer.weight, layer.bias)
        inner = layer.weight.shape[0] == HIDDEN and layer is not model.lm_head
        return y.astype("float32") if inner else y

    model, twin = with_twin(HalfLlama())
    expected = twin.to(dtype="float32")(batch(), batch())
    expected.backward()
    monkeypatch.setattr(nn.Linear, "forward", linear)
    model.to(dtype=dtype)
    tp.parallelize(model, sequence_parallel=sequence, example=(batch(), batch()))
    loss = model(batch(), batch())
    loss.backward()
    assert float(loss) == pytest.approx(float(expected), rel=tolerance)
    for own, dense in zip(model.parameters(), twin.parameters(), strict=True):
        if dense.grad is not None:
            assert own.grad.dtype == own.dtype == getattr(paddle, dtype)
            error = placement_of(own).join(own.grad).astype("float32") - dense.grad
            assert float(error.norm()) < tolerance * float(dense.grad.norm())


@pytest.mark.on(2)
def test_ranks_that_were_seeded_differently_get_the_first_ranks_model(group):
    paddle.seed(0)
    twin = Llama()
    paddle.seed(group.rank)
    assert_same_step(tp.parallelize(Llama()), twin)
    assert len(set(tp.comm.gather(paddle.rand([1]), group).tolist())) == 1


@pytest.mark.on(2)
@either_way
def test_dropout_differs_across_shards_keeps_replicas_equal_and_survives_recompute(group, sequence):
    results = []
    for again in (False, True):
        paddle.seed(0)
        model = tp.parallelize(models.randomised(GPT2(0.5)), GPT2_PLAN, sequence_parallel=sequence)
        masks = []
        model.h[0].attn.inner_dropout.register_forward_post_hook(
            lambda _, inputs, y, masks=masks: masks.append((y == 0).flatten()[:56].astype("int32"))
        )
        for block in model.h if again else []:
            block.attn.forward = lambda x, stock=block.attn.forward: recompute(stock, x)
        losses = [model(batch(), batch()) for _ in range(2)]
        sum(losses).backward()
        results.append(models.dense_gradients(model))
        assert float(losses[0]) != float(losses[1])
        rows = tp.comm.gather(masks[0][None], group).tolist()
        assert len(set(map(tuple, rows))) == group.nranks
        for x in (
            losses[1].detach().reshape([1]),
            model.wpe.weight.grad,
            model.h[0].ln_1.bias.grad,
        ):
            first, *others = tp.comm.gather(x[None], group).numpy()
            np.testing.assert_allclose(others, [first] * len(others), rtol=1e-5, atol=1e-7)
    for name, gradient in results[0].items():
        np.testing.assert_allclose(results[1][name], gradient, rtol=1e-4, atol=1e-6)


@pytest.mark.on(2)
def test_parameters_that_are_thawed_or_added_later_and_main_grad_are_summed_too():
    model, twin = with_twin(Llama())
    model.layers[0].input_layernorm.weight.trainable = False
    tp.parallelize(model, sequence_parallel=True)
    model.layers[0].input_layernorm.weight.trainable = True
    for each, dtype in ((model, "float32"), (twin, "float64")):
        each.layers[1].input_layernorm = models.randomised(models.Norm()).to(dtype=dtype)
    assert_same_step(model, twin)
    model.clear_gradients(set_to_zero=False)
    MixPrecisionLayer(model, "bfloat16")(batch(), batch()).backward()
    norms = [each.layers[0].input_layernorm.weight for each in (model, twin)]
    np.testing.assert_allclose(norms[0].main_grad.numpy(), norms[1].grad.numpy(), 1e-4, 1e-6)


@pytest.mark.on(2)
def test_copies_and_checkpoints(shared_folder):
    settings = {"heads": 6, "key_values": 1, "packing": "parts", "extras": True, "blocks": 1}
    model, twin = split(Llama(**settings), packed("parts"), True)
    clone, dense = copy.deepcopy(model), tp.nn.to_dense(model)
    tp.nn.save_checkpoint(shared_folder / "parallelized", model)
    for parameter in model.parameters():
        parameter.set_value(paddle.zeros_like(parameter))
    assert_same_step(clone, twin)
    with traffic.recording() as sent:
        dense(batch(), batch()).backward()
    assert not sent and dense.layers[0].self_attn.num_heads == 6
    assert_same_gradients(dense, twin)

    unsplit = Llama(**settings)
    for each in (model, unsplit):
        tp.nn.load_checkpoint(shared_folder / "parallelized", each)
        np.testing.assert_allclose(each(batch()).numpy(), twin(batch()).numpy(), 1e-4, 1e-5)
    fresh = tp.parallelize(Llama(**settings), packed("parts"))
    state = {name: x for name, x in unsplit.state_dict().items() if name != "lm_head.weight"}
    tp.nn.load_dense_state_dict(fresh, state)
    np.testing.assert_allclose(fresh(batch()).numpy(), twin(batch()).numpy(), 1e-4, 1e-5)


@pytest.mark.on("sharding2-tensor2")
@pytest.mark.parametrize("wrapper", ["data", "sharding"])
def test_it_combines_with_data_parallelism_and_sharding_stage_1(wrapper):
    model, twin = split(Llama(heads=4, key_values=1, blocks=1), None, True)
    replicas = fleet.get_hybrid_communicate_group().get_sharding_parallel_group()
    clip = nn.ClipGradByGlobalNorm(0.1) if wrapper == "sharding" else None
    optimizers = [
        paddle.optimizer.Momentum(0.3, parameters=each.parameters(), grad_clip=clip)
        for each in (model, twin)
    ]
    if wrapper == "data":
        wrapped = paddle.DataParallel(model, group=replicas)
    else:
        wrapped = fleet.distributed_model(model)
        optimizers[0] = fleet.distributed_optimizer(optimizers[0])
    for step in range(2):
        ids = batch(seed=step)
        own = ids[replicas.rank : replicas.rank + 1]
        for loss, optimizer in zip((wrapped(own, own), twin(ids, ids)), optimizers, strict=True):
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
    state = tp.nn.dense_state_dict(model)
    for name, value in twin.state_dict().items():
        np.testing.assert_allclose(state[name].numpy(), value.numpy(), 1e-4, 1e-5, err_msg=name)
