"""`parallelize` with no plan on a library's stock classes, against their dense twins.

`build(**settings)` gives a model and the keywords of a call that returns its loss.
"""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet import HybridCommunicateGroup

import paddle_tp as tp
from support import every_class
from support.plain_models import dense_gradients
from support.splits import (
    assert_fast,
    assert_megatrons_collectives,
    block_sizes,
    collectives_of_a_step,
    largest_share,
    parallelized,
)
from support.steps import VOCAB, assert_same

DOCS = Path(__file__).parents[2] / "docs" / "parallelize.md"
SHARE = 0.6  # of the blocks' weights, on either of two ranks
TOLERANCE = 1e-4
REFUSAL = "parallelize|to_dense|dense_state_dict|this rank's share|Shape not match"


def trainable(library, classes):
    return [name for name in classes if name not in every_class.documented(library, "Cannot train")]


def exceptions(library):
    """The classes in this library's rows of the table under "Families"."""
    section = DOCS.read_text("utf-8").partition("\n## Families\n")[2].split("\n## ")[0]
    rows = re.findall(rf"^\| {library} \|(.*?)\|", section, re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(rows)))


def built(build, **settings):
    """The same model and inputs at each call, in training mode but without dropout."""
    paddle.seed(0)
    np.random.seed(0)
    model, inputs = build(**settings)
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        for owner in (layer, vars(layer).get("config", layer)):
            for name, value in list(vars(owner).items()):
                if "drop" in name and isinstance(value, float):
                    setattr(owner, name, 0.0)
    return model, inputs


def step(model, inputs):
    """The loss, and the dense gradient of each parameter."""
    model.clear_gradients(False)
    loss = every_class.seeded_loss(model, inputs)
    loss.backward()
    found = {name: value for name, value in dense_gradients(model).items() if value.size}
    return {"loss": loss.numpy().reshape([]), **found}


def ids_suffice(model, inputs):
    for names in (["input_ids", "labels"], ["input_ids"]):
        try:
            model(**{name: inputs[name].clone() for name in names})
        except Exception:
            continue
        return True
    return False


def split_as_the_dense_one(build, sequence=False, **settings):
    """The split model, its inputs, and the largest share of its blocks' weights on a rank."""
    (model, inputs), (twin, _) = built(build, **settings), built(build, **settings)
    # Some heads take their weight for a shard wherever fleet has a tensor group.
    with mock.patch.object(HybridCommunicateGroup, "get_model_parallel_world_size", lambda _: 1):
        expected, sizes = step(twin, inputs), block_sizes(twin)
        example = None if ids_suffice(twin, inputs) else built(build, **settings)[1]
    parallelized(model, sequence_parallel=sequence, example=example)
    assert_same(step(model, inputs), expected, TOLERANCE)
    return model, inputs, largest_share(model, sizes)


def assert_right_and_as_documented(library, name, build):
    model, _, share = split_as_the_dense_one(build)
    if (share > SHARE) != (name in exceptions(library)):
        pytest.fail(
            f"{name} is right, with {share:.0%} of its blocks' weights on a rank. The table under "
            f'"Families" in {DOCS.name} must have a row "| {library} | `{name}` | why |" if and '
            f"only if that is over {SHARE:.0%}.\n{tp.plan.report(model)}",
            pytrace=False,
        )


def assert_nine_in_ten_are_split(library, names):
    assert "\n## Families\n" in DOCS.read_text("utf-8")
    assert exceptions(library) <= set(names)
    assert len(exceptions(library)) <= 0.1 * len(names)


def assert_fast_everywhere(build, sequence, experts=None, **settings):
    """`experts` names the setting that counts them."""
    counts = []
    for more in [{experts: 3}, {experts: 7}] if experts else [{}]:
        model, inputs, share = split_as_the_dense_one(build, sequence, **settings, **more)
        assert_fast(model)
        assert share <= SHARE, tp.plan.report(model)
        blocks = next(each for each in model.sublayers() if isinstance(each, nn.LayerList))
        forward, everything = collectives_of_a_step(
            blocks, lambda model=model, inputs=inputs: every_class.seeded_loss(model, inputs)
        )
        assert_megatrons_collectives(forward, 2 * len(blocks), sequence)
        counts.append(len(everything))
    assert counts[-1] <= counts[0], "The collectives grow with the experts."


def assert_dense_or_refused(build, use, may_refuse=True):
    """`use(model, inputs)` is stock code. What it returns, and the next step, are the twin's."""

    def outcome(model, inputs):
        paddle.seed(1)
        return use(model, inputs), step(model, inputs)

    expected, expected_step = outcome(*built(build))
    model, inputs = built(build)
    try:
        actual, actual_step = outcome(tp.parallelize(model), inputs)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        if may_refuse and re.search(REFUSAL, str(error)):
            return
        raise
    if expected is not None:
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, TOLERANCE, 1e-5)
    assert_same(actual_step, expected_step, TOLERANCE)


def _table(model):
    return model.get_input_embeddings().weight


def _resize(size):
    def use(model, inputs):
        model.resize_token_embeddings(size)
        for name in ("input_ids", "labels"):
            inputs[name] = paddle.where(inputs[name] < 0, inputs[name], inputs[name] % size)
        return model.config.vocab_size

    return use


def _replace_the_embedding(model, inputs):
    model.set_input_embeddings(nn.Embedding(VOCAB, model.config.hidden_size))
    model.tie_weights()


def _overwrite_the_table(model, inputs):
    _table(model).set_value(paddle.rand([VOCAB, model.config.hidden_size]))


def _pass_embeddings(model, inputs):
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs["input_ids"])
    inputs["input_ids"] = None


def _down(model):
    return next(layer for name, layer in model.named_sublayers() if name.endswith("down_proj"))


def _replace_a_weight(model, inputs):
    shape = [model.config.intermediate_size, model.config.hidden_size]
    _down(model).weight = paddle.create_parameter(shape, "float32")


def _widen(model, inputs):
    model.to(dtype="float64")
    model.to(dtype="float32")


def _generate(model, inputs):
    model.eval()
    ids = inputs["input_ids"][:, :3]
    settings = {"max_new_tokens": 4, "pad_token_id": 0, "use_cache": True}
    new = model.generate(ids, attention_mask=paddle.ones_like(ids), **settings)[0]
    model.train()
    return new.numpy()


# Stock code that must work, on a model whose head is tied.
WORKS = {
    "tie_weights": lambda model, inputs: model.tie_weights(),
    "inputs_embeds": _pass_embeddings,
    "generate": _generate,
    "to_dtype": _widen,
}
# Stock code that may be refused instead.
TOUCHES_WEIGHTS = {
    "grow_vocabulary": _resize(VOCAB + 8),
    "shrink_vocabulary_to_a_shards_size": _resize(VOCAB // 2),
    "set_input_embeddings": _replace_the_embedding,
    "overwrite_the_table": _overwrite_the_table,
    "replace_a_weight": _replace_a_weight,
}


def _merged_loss(model, inputs):
    model.merge()
    loss = float(every_class.seeded_loss(model, inputs))
    model.unmerge()
    return loss


def _loss_without_adapters(model, inputs):
    model.disable_lora()
    loss = float(every_class.seeded_loss(model, inputs))
    model.enable_lora()
    return loss


# Stock code on a LoRAModel.
ADAPTERS = {"merge_and_unmerge": _merged_loss, "disable": _loss_without_adapters}
