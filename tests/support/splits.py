"""What a user can observe of a split: its warning, its report, its share and its collectives."""

import copy
import warnings
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

import paddle_tp as tp
from paddle_tp.comm import traffic
from support.plain_models import batch
from support.steps import assert_same
from support.unusual import initialised

LIBRARIES = {"paddle", "paddlenlp", "paddleformers"}
USUAL_PLAN = {
    "embed_tokens": tp.plan.Vocabulary(),
    "lm_head": tp.plan.Vocabulary(),
    "self_attn": tp.plan.Attention(),
    "mlp": tp.plan.MLP(),
}


def on_each_rank(x):
    """[ranks, ...], as an array."""
    return tp.comm.gather(paddle.to_tensor(x)[None], tp.tensor_parallel_group(), axis=0).numpy()


def parallelized(model, plan=None, **options):
    """Split the model, and check that it warns once if it steps down. Returns the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert tp.parallelize(model, plan, **options) is model
    ours = [
        str(each.message)
        for each in caught
        if each.category is UserWarning
        and not LIBRARIES & set(Path(each.filename).parts)
        and "paddle_tp.patch" not in str(each.message)
    ]
    assert len(ours) <= 1, ours
    report = tp.plan.report(model)
    lowered = [row for row in report.rows if row.step in (2, 3)]
    assert all(row.reason for row in lowered), report
    if plan is None and lowered:
        assert on_each_rank(len(ours)).any(), f"It stepped down without a warning.\n{report}"
    return ours


def block_sizes(model):
    """Of each parameter that lies in a list of layers."""
    lists = tuple(
        f"{name}."
        for name, layer in model.named_sublayers()
        if isinstance(layer, nn.LayerList | nn.Sequential)
    )
    return {name: int(p.size) for name, p in model.named_parameters() if name.startswith(lists)}


def largest_share(model, dense_sizes):
    own = sum(int(p.size) for name, p in model.named_parameters() if name in dense_sizes)
    return float(on_each_rank(own / sum(dense_sizes.values())).max())


def assert_fast(model):
    report = tp.plan.report(model)
    assert {row.step for row in report.rows} - {None} == {1}, report
    assert not report.whole_tokens, report


def collectives_of_a_step(blocks, loss):
    """Those from the first block's start to the last one's end, and those of the whole step."""
    marks, blocks = [], list(blocks)
    with traffic.recording() as sent, tp.unchecked():
        hooks = [
            blocks[0].register_forward_pre_hook(lambda *_: marks.append(len(sent))),
            blocks[-1].register_forward_post_hook(lambda *_: marks.append(len(sent))),
        ]
        loss().backward()
    for hook in hooks:
        hook.remove()
    start, stop = marks
    return sent[start:stop], sent


def assert_megatrons_collectives(forward, layers, sequence):
    """One reduction for each attention layer, MLP or mixture of experts."""
    kinds = [message.collective for message in forward]
    if sequence:  # the tokens may be split and joined within these bounds
        assert kinds.count("reduce_scatter") in (layers, layers + 1), forward
        assert len(kinds) <= 2 * layers + 2, forward
    else:
        assert kinds == ["all_reduce"] * layers, forward


def with_twin(model):
    """The model, with its first weights, and a float64 copy of it."""
    twin = copy.deepcopy(initialised(model))
    twin.to(dtype="float64")
    return model, twin


def refusal(model, plan=None, **options):
    """Split the model and return "", or return why all ranks refuse to."""
    try:
        parallelized(model, plan, **options)
        message = ""
    except ValueError as error:
        message = str(error)
    assert len(set(on_each_rank(int(bool(message))))) == 1, f"Only some ranks refuse: {message}"
    return message


def plain_sgd(parameters):
    return paddle.optimizer.SGD(0.1, parameters=parameters)


def assert_trains_to_the_twins_weights(model, twin, optimizer_of=plain_sgd, lengths=(7, 4)):
    """The losses, the change of each weight and buffer, and then the logits in evaluation."""
    start = {name: value.numpy() for name, value in twin.state_dict().items()}
    losses, logits = [], []
    for each in (model, twin):
        optimizer = optimizer_of(each.parameters())
        for step, time in enumerate(lengths):
            loss = each(batch(time, step), batch(time, step))
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            losses.append(float(loss))
        each.eval()
        with paddle.no_grad():
            logits.append(each(batch(5)).numpy())
        each.train()
    np.testing.assert_allclose(losses[: len(lengths)], losses[len(lengths) :], 1e-4)
    changes = [
        {name: value.numpy() - start[name] for name, value in state.items()}
        for state in (tp.nn.dense_state_dict(model), twin.state_dict())
    ]
    assert_same(*changes, 2e-3)
    np.testing.assert_allclose(*logits, 1e-3, 1e-3)
