"""`parallelize` on lazy models and on models on the host, with and without a folder of weights."""

from contextlib import nullcontext

import ml_dtypes
import numpy as np
import paddle
import pytest

import paddle_tp as tp
from paddle_tp._paddle.tensors import on_device
from paddle_tp.nn.sharded_weights import is_shard
from paddle_tp.state.weight_files import WeightFiles
from support.plain_models import Llama, assert_same_gradients, assert_same_step, batch, randomised
from support.plugin import counting
from support.trainers import assert_same_weights, dense_arrays
from support.training import from_all

PLACES = {"lazy": paddle.LazyGuard, "host": lambda: on_device("cpu")}
either_place = pytest.mark.parametrize("place", PLACES)


def built(place="device", **settings):
    paddle.seed(3)
    with PLACES.get(place, nullcontext)():
        model = Llama(**{"blocks": 1} | settings)
        model.register_buffer("stored", paddle.zeros([3]))
        model.register_buffer("computed", paddle.arange(3), persistable=False)
    return model


def trained(**settings):
    model = randomised(built(**settings))
    model.stored += 1
    return model


def state(model):
    """All that a refusal must leave as it was."""
    return [
        (x.shape, is_shard(x), x._is_initialized() and (str(x.place), x.numpy().tobytes()))
        for x in (*model.parameters(), *model.buffers())
    ]


@pytest.mark.on(1, 3, "device1", "device2")
@either_place
def test_a_model_gets_its_shards_from_a_folder(place, folder):
    tp.nn.save_pretrained(twin := trained(extras=True), folder)
    model = tp.parallelize(built(place, extras=True), weights=folder)
    assert {str(x.place) for x in (*model.parameters(), *model.buffers())} == {str(batch().place)}
    assert_same_weights(model, twin)
    assert_same_step(model, twin)


@pytest.mark.on(1, 2, "device2")
@either_place
def test_without_a_folder_the_values_are_the_first_ranks_own(place, group):
    expected = dense_arrays(built("device" if place == "lazy" else place))
    model = built(place)
    if place == "host" and group and group.rank:
        randomised(model)  # which also takes them to the device
    tp.parallelize(model)
    np.testing.assert_equal(dense_arrays(model), expected)
    assert {str(x.place) for x in model.parameters()} == {str(batch().place)}


@pytest.mark.on("device2")
def test_gradients_leave_the_host_with_their_parameters():
    model, twin = built("host"), built("host")
    with on_device("cpu"):
        for each in (model, twin):
            each(batch(), batch()).backward()
    assert_same_gradients(tp.parallelize(model), twin)
    assert {str(x.grad.place) for x in model.parameters()} == {str(batch().place)}


@pytest.mark.on(2)
def test_a_lazy_bfloat16_model_gets_rounded_weights(folder):
    tp.nn.save_pretrained(twin := trained(), folder)
    paddle.set_default_dtype("bfloat16")
    try:
        model = built("lazy")
    finally:
        paddle.set_default_dtype("float32")
    found = tp.nn.dense_state_dict(tp.parallelize(model, weights=folder, verify=False))
    for name, x in twin.named_parameters():
        rounded = x.numpy().astype(ml_dtypes.bfloat16)
        assert found[name].numpy().tobytes() == rounded.tobytes(), name


@pytest.mark.on(2)
def test_adapters_that_the_folder_lacks_run_their_initializers(folder):
    twin = trained(extras=True)
    for name in twin.state_dict():
        if name[-2:] in (".a", ".b"):
            delattr(dict(twin.named_sublayers())[name[:-2]], name[-1])
    tp.nn.save_pretrained(twin, folder, rename=lambda name: name.replace(".base.", "."))
    found = dense_arrays(tp.parallelize(built("lazy", extras=True), weights=folder))
    for name, x in dense_arrays(twin).items():
        np.testing.assert_array_equal(found.pop(name), x)
    assert found and all(x.std() > 0 for name, x in found.items() if name.endswith(".a"))


@pytest.mark.on(2, "device2")
@pytest.mark.parametrize("place", [*PLACES, "device"])
def test_a_refusal_changes_nothing(place, folder, group, monkeypatch):
    def read(self, name, boxes):
        if group.rank and "norm" in name:
            raise ValueError(f"cannot read {name}")
        return stock(self, name, boxes)

    tp.nn.save_pretrained(twin := trained(), folder / "right")
    tp.nn.save_pretrained(twin, folder / "wrong", rename={"norm.weight": "other"})
    model = built(place)
    before, stock = state(model), WeightFiles.read
    with pytest.raises(ValueError, match=r"lacks 1 .*norm\.weight"):
        tp.parallelize(model, weights=folder / "wrong")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="cannot read"):
        patch.setattr(WeightFiles, "read", read)
        tp.parallelize(model, weights=folder / "right")
    with pytest.raises(ValueError, match="Which parameters are lazy"):
        tp.parallelize(built("lazy" if group.rank else "device"))
    with pytest.raises(ValueError, match="Whether there are weights"):
        tp.parallelize(model, weights=folder / "right" if group.rank else None)
    with pytest.raises(ValueError, match="dense model fails on example"):
        tp.parallelize(model, weights=folder / "right", example=("text",))
    if place != "device":
        with pytest.raises(ValueError, match="dense model fails on example"):
            tp.parallelize(model, example=("text",))
    assert from_all(state(model) == before) == [True, True]
    assert_same_step(tp.parallelize(model, weights=folder / "right"), twin)


@pytest.mark.on("device2")
@pytest.mark.parametrize(("place", "loaded"), [("lazy", True), ("lazy", False), ("host", False)])
def test_the_device_holds_its_share_and_one_dense_tensor(place, loaded, folder):
    model = built(place, **(settings := {"blocks": 8, "heads": 72, "key_values": 24}))
    sizes = [4 * int(np.prod(x.shape)) for x in model.parameters()]
    tp.nn.save_pretrained(built("host", **settings), folder)
    with counting() as costs:
        tp.parallelize(model, weights=folder if loaded else None, verify=False)
    with counting() as copy:  # the allocator rounds sizes up
        shards = [x.detach().clone() for x in model.parameters()]
    assert sum(4 * x.size for x in shards) < 0.7 * sum(sizes)
    assert costs.peak_bytes < copy.peak_bytes + 4 * max(sizes)
