"""`patch` on layers that make PaddleFleet's calls. The unpatched twin is the reference."""

import paddle
import pytest
from paddle.distributed import fleet

import paddle_tp as tp
from paddle_tp.fuse import losses
from support import fleet_like
from support.steps import assert_same, batch, gradients, patched, randomise, wholly_fused


@pytest.fixture(autouse=True)
def paddlefleet(monkeypatch):
    fleet_like.install(monkeypatch)


def build(**settings):
    return randomise(fleet_like.GPTModel(fleet_like.config(**settings)))


def step(model):
    inputs = batch(4)
    return gradients(model, model._loss_fn[0](model.forward(inputs), inputs["labels"]))


@pytest.mark.on(2)
@pytest.mark.parametrize("chunk", [0, 4])
@pytest.mark.parametrize(("sequence", "shards"), [(False, False), (False, True), (True, True)])
def test_a_sharded_head_is_fused(sequence, shards, chunk):
    model = build(sequence_parallel=sequence, parallel_output=shards, num_nextn_predict_layers=1)
    expected = step(model)
    model.config.fused_linear_ce_loss_chunk = chunk  # whose own kernel takes no shard
    with wholly_fused(model):
        assert_same(step(model), expected)


@pytest.mark.on(2)
def test_the_experimental_head_gathers_its_input_and_keeps_its_shard():
    model = build(gpt_model_use_experimental_version=True, sequence_parallel=True)
    expected = step(model)
    with wholly_fused(model):
        assert_same(step(model), expected)


@pytest.mark.on("data2")
def test_each_branch_of_the_loss_keeps_its_own_mean():
    model, found = build(gpt_model_use_experimental_version=True), []
    for model.config.fused_linear_ce_loss_chunk in (0, 4):
        found.append(step(model))
        with wholly_fused(model):
            assert_same(step(model), found[-1])
    assert abs(found[0]["loss"] - found[1]["loss"]) > 0.01


@pytest.mark.on(2)
def test_the_fused_loss_gets_the_parameter_and_not_its_transpose(monkeypatch):
    """Only then can the weight's gradient go straight into `main_grad`."""
    model, seen = build(), []

    def spy(**keywords):
        seen.append(keywords["weight"])
        return tp.linear_cross_entropy(**keywords)

    monkeypatch.setattr(losses, "linear_cross_entropy", spy)
    with wholly_fused(model):
        step(model)
    assert [id(x) for x in seen] == [id(model.run_function[-1].weight)]


@pytest.mark.on(2)
def test_logits_that_a_last_stage_hands_on_can_be_made_until_a_step():
    model, inputs = build(), batch()
    expected = model(inputs).numpy()
    with patched(model):
        early, late = model(inputs), model(inputs)
        step(model)
        assert (early.numpy() == expected).all()
        randomise(model, seed=1)
        for use in (late.numpy, lambda: model._loss_fn[0](late, inputs["labels"])):
            with pytest.raises(TypeError, match=r"paddle_tp\.patch.*weights had changed"):
                use()


@pytest.mark.on("pipeline4")
@pytest.mark.parametrize("overlap_p2p", [False, True])
def test_a_schedule_that_overlaps_forward_and_backward_is_fused(overlap_p2p):
    strategy = fleet.DistributedStrategy()
    strategy.pipeline_configs = {"accumulate_steps": 8, "micro_batch_size": 1}
    settings = strategy.hybrid_configs["pp_configs"]
    settings.forward_backward_overlap_scheduler, settings.use_batch_p2p_comm = True, False
    settings.overlap_p2p_comm = overlap_p2p
    chunks = {"num_virtual_pipeline_stages": 2, "seg_method": "layer:Block"}
    model = fleet_like.GPTModel(fleet_like.config(), 8, **chunks)
    hybrid, last = fleet.get_hybrid_communicate_group(), paddle.distributed.get_rank() == 3
    engine = fleet.meta_parallel.PipelineParallelWithInterleave(randomise(model), hybrid, strategy)

    def run():
        ids, labels = (x.split(8) for x in batch(8).values())
        model.clear_gradients(False)
        data = engine._prepare_training([{"input_ids": ids}, labels], optimizer, None)
        loss = engine.forward_backward_pipeline(data, None)
        return {"loss": loss.numpy(), **{k: p.grad.numpy() for k, p in model.named_parameters()}}

    optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.1, model.parameters()))
    assert engine.overlap_schedule_mode
    expected = run()
    with (wholly_fused if last else patched)(model) as handle:
        assert_same(run(), expected)
    assert not last or "8 of 8 losses were fused" in str(handle)
