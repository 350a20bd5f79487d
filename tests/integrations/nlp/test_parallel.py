"""Tensor, sequence, data and pipeline parallelism on real ranks."""

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet
from paddlenlp import trainer as library
from scipy.special import log_softmax

import paddle_tp as tp
from support.steps import (
    TRAINED,
    VOCAB,
    assert_patch_matches,
    assert_same,
    batch,
    collate,
    examples,
    gradients,
    make_trainer,
    no_logits,
    patched,
    step,
    train,
    weights,
)
from support.tiny import VARIANTS, degree, ignored, tiny

PIPES = ["Llama", "Qwen2", "Qwen2Moe", "QWen", "Gemma", "GPT"]


@pytest.mark.on(2)
def test_fleets_parallel_cross_entropy_runs(group):
    rng = np.random.default_rng(0)
    logits, upstream = rng.normal(0, 40, (2, 3, 10)), rng.normal(size=(2, 3, 1))
    labels = np.array([[0, 4, 5], [9, 7, 3]])
    hot, counts = np.eye(10)[labels], (labels != 7)[..., None]
    own = slice(*tp.shard_range(10, group))
    shard = paddle.to_tensor(logits[..., own], stop_gradient=False)
    criterion = fleet.meta_parallel.ParallelCrossEntropy(ignore_index=7)
    loss = criterion(shard, paddle.to_tensor(labels))
    (loss * paddle.to_tensor(upstream)).sum().backward()
    log_probs = log_softmax(logits, -1)
    expected = -(log_probs * hot * counts).sum(-1, keepdims=True)
    np.testing.assert_allclose(loss.numpy(), expected, atol=1e-11)
    expected = (np.exp(log_probs) - hot) * counts * upstream
    np.testing.assert_allclose(shard.grad.numpy(), expected[..., own], atol=1e-11)
    with pytest.raises(ValueError, match="label holds 10"):
        criterion(shard, paddle.to_tensor(labels + 1))


@pytest.mark.on(2)
@pytest.mark.parametrize("keep_sharded", [False, True])
@pytest.mark.parametrize(("family", "tied"), VARIANTS)
def test_tensor_parallel_matches(family, tied, keep_sharded, group):
    model = tiny(family, tied, tensor_parallel_output=keep_sharded, **degree(group))
    assert VOCAB // 2 in model.lm_head.parameters()[0].shape
    assert_patch_matches(model, batch(ignore_index=ignored(family)))


@pytest.mark.on(2)
@pytest.mark.parametrize(
    ("family", "tied"),
    [
        ("Llama", False),
        ("Llama", True),
        ("Qwen2", True),
        ("QWen", False),
        ("GPT", True),
    ],
)
def test_sequence_parallel_matches(family, tied, group):
    model = tiny(family, tied, sequence_parallel=True, **degree(group))
    assert_patch_matches(model, batch(ignore_index=ignored(family)))


@pytest.mark.on(2)
@pytest.mark.parametrize("sequence", [False, True])
def test_a_vocabulary_that_does_not_divide_matches(sequence, group):
    model = tiny(vocab_size=VOCAB + 1, sequence_parallel=sequence, **degree(group))
    assert not model.lm_head.weight.is_distributed
    assert_patch_matches(model, batch())


def joined(model, arrays, group):
    """The ranks' shards of each parameter's array, as one."""
    whole = dict(arrays)
    for name, parameter in model.named_parameters():
        if parameter.is_distributed:
            shard = paddle.to_tensor(arrays[name])
            whole[name] = tp.comm.gather(shard, group, parameter.split_axis).numpy()
    return whole


def by_hand(model, rows, size):
    """What `train` returns, from a plain loop over whole batches."""
    before, losses = weights(model), []
    for index in range(3):
        found = step(model, collate(rows[index * size : (index + 1) * size]))
        losses.append(found["loss"])
        for name, parameter in model.named_parameters():
            parameter.set_value(parameter.numpy() - np.float32(0.1 * 0.9**index) * found[name])
    moved = {name: value - before[name] for name, value in weights(model).items()}
    return {"loss": np.array(losses), **moved}


@pytest.mark.on(2)
@pytest.mark.parametrize("how", ["stock", "patched", "exact"])
@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_three_trainer_steps_match_the_whole_model(tied, sequence, how, group, tmp_path):
    rows, whole = examples(12), tiny(tied=tied)
    model = tiny(tied=tied, sequence_parallel=sequence, **degree(group))
    for name, value in joined(model, weights(model), group).items():
        dict(whole.named_parameters())[name].set_value(value)
    sizes = {"size": 2, "accumulate": 2} if how == "exact" else {"size": 4}
    trainer = make_trainer(library, model, rows, tmp_path, tensor_parallel_degree=2, **sizes)
    trainer.args.sequence_parallel = sequence
    trainer.args.fuse_sequence_parallel_allreduce = False
    if how == "stock":
        found = train(trainer)
    else:
        with patched(model) as handle, no_logits(model.lm_head):
            if how == "exact":
                handle.average_exactly(trainer)
            found = train(trainer)
    assert_same(joined(model, found, group), by_hand(whole, rows, 4), TRAINED)


@pytest.mark.on("data2")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_exact_averaging_spans_data_parallel_ranks(accumulate, tmp_path):
    rows, model = examples(12), tiny(tied=True)
    rows[1]["labels"][:] = -100
    trainer = make_trainer(library, model, rows, tmp_path, 2 // accumulate, accumulate)
    with patched(model) as handle:
        handle.average_exactly(trainer)
        assert_same(train(trainer), by_hand(tiny(tied=True), rows, 4), TRAINED)


@pytest.mark.on("data2")
def test_data_parallel_finds_the_parameters_behind_deferred_logits():
    model = tiny(use_fused_head_and_loss_fn=True)
    ranks = [step(model, batch(seed=rank)) for rank in range(2)]
    inputs = batch(seed=paddle.distributed.get_rank())
    wrapped = paddle.DataParallel(model, find_unused_parameters=True)
    with patched(), no_logits(model.lm_head):
        found = gradients(model, model.criterion(wrapped(inputs["input_ids"])[0], inputs["labels"]))
    expected = {name: (ranks[0][name] + ranks[1][name]) / 2 for name in found}
    assert_same(found, expected | {"loss": ranks[paddle.distributed.get_rank()]["loss"]})


@pytest.mark.on(2)
def test_fleets_wrapper_is_seen_through(group):
    model = tiny(**degree(group))
    wrapped, expected = fleet.distributed_model(model), step(model, batch())
    with patched(wrapped), no_logits(model.lm_head):
        assert_same(gradients(model, wrapped(**batch())[0]), expected)


@pytest.mark.on(2)
@pytest.mark.parametrize("sequence", [False, True])
def test_a_tensor_parallel_pipe_matches(sequence, group):
    model = tiny(suffix="ForCausalLMPipe", sequence_parallel=sequence, **degree(group))
    inputs = batch()

    def run():
        return gradients(model, model._loss_fn[0](model(inputs["input_ids"]), inputs["labels"]))

    expected = run()
    with patched(model):
        with no_logits(model.run_function[-1]):
            assert_same(run(), expected)
        model.eval()
        assert model(inputs["input_ids"]).shape[-1] == VOCAB // 2


def two_stages(family, tied, rows, folder, size, accumulate):
    strategy = fleet.fleet._user_defined_strategy
    strategy.pipeline_configs = {"accumulate_steps": accumulate, "micro_batch_size": size}
    model = tiny(family, tied, "ForCausalLMPipe", pipeline_parallel_degree=2)
    return make_trainer(library, model, rows, folder, size, accumulate, pipeline_parallel_degree=2)


@pytest.mark.on("pipeline2")
@pytest.mark.parametrize(
    ("family", "tied"), [("Llama", True), *((name, name in ("Gemma", "GPT")) for name in PIPES)]
)
def test_three_steps_on_two_stages_match(family, tied, tmp_path):
    rows = examples(12, ignore_index=ignored(family))
    expected = train(two_stages(family, tied, rows, tmp_path, 2, 2))
    trainer = two_stages(family, tied, rows, tmp_path, 2, 2)
    with patched(trainer.model) as handle:
        if paddle.distributed.get_rank() == 0:
            assert "another pipeline stage" in str(handle)
            found = train(trainer)
        else:
            with no_logits(trainer.model.run_function[-1]):
                found = train(trainer)
    assert_same(found, expected, TRAINED)


@pytest.mark.on("pipeline2")
def test_exact_averaging_on_two_stages_equals_the_full_batch(tmp_path):
    rows = examples(12)
    expected = train(two_stages("Llama", False, rows, tmp_path, 4, 1))
    trainer = two_stages("Llama", False, rows, tmp_path, 1, 4)
    with patched(trainer.model) as handle:
        handle.average_exactly(trainer)
        assert_same(train(trainer), expected, TRAINED)
