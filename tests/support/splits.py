"""What a user can observe of a split: its warning, its report, its share and its collectives."""

import warnings
from pathlib import Path

import paddle
from paddle import nn

import paddle_tp as tp
from paddle_tp.comm import traffic

LIBRARIES = {"paddle", "paddlenlp", "paddleformers"}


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
