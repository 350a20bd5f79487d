"""`patch(model)` against the unpatched model, in one process."""

import copy
import inspect

import numpy as np
import paddle
import pytest
from paddlenlp import transformers
from paddlenlp.peft import LoRAConfig, LoRAModel
from scipy.special import log_softmax

import paddle_tp as tp
from paddle_tp.fuse import losses
from support.steps import (
    LENGTH,
    VOCAB,
    assert_patch_matches,
    assert_same,
    batch,
    gradients,
    no_logits,
    patched,
    randomise,
    step,
)
from support.tiny import VARIANTS, generated, ignored, tiny


@pytest.mark.parametrize("return_dict", [False, True])
@pytest.mark.parametrize(("family", "tied"), VARIANTS)
def test_loss_and_gradients_match(family, tied, return_dict):
    inputs = batch(ignore_index=ignored(family))
    assert_patch_matches(tiny(family, tied), inputs, return_dict=return_dict)


def test_the_router_loss_is_kept():
    """The stock Qwen2-MoE cannot compute its own."""
    model, inputs = tiny("Mixtral", router_aux_loss_coef=0.5), batch()
    routed = {"output_router_logits": True, "return_dict": True}
    assert step(model, inputs, **routed)["loss"] > step(model, inputs)["loss"] + 0.1
    assert_patch_matches(model, inputs, **routed)


def test_the_configs_ignore_index_is_kept():
    assert_patch_matches(tiny(ignore_index=5), batch(ignore_index=5))


def test_recompute_matches():
    assert_patch_matches(tiny(recompute=True, use_cache=False), batch())


@pytest.mark.parametrize(("family", "tied"), VARIANTS)
def test_only_training_with_labels_changes(family, tied):
    model, inputs = tiny(family, tied), batch(ignore_index=ignored(family))
    signature = inspect.signature(model.forward)
    logits = model(inputs["input_ids"], return_dict=True).logits
    with patched(model):
        assert inspect.signature(model.forward) == signature
        assert model(**inputs, return_dict=True).logits is None
        assert model(**inputs, return_dict=False)[1] is None
        assert paddle.equal_all(model(inputs["input_ids"], return_dict=True).logits, logits)
        model.eval()
        stock = model(**inputs, return_dict=True)
        np.testing.assert_allclose(stock.logits, logits, atol=1e-5)
    with patched(model, eval_logits=False) as handle:
        fused = model(**inputs, return_dict=True)
    assert fused.logits is None and "evaluation" in str(handle)
    assert float(fused.loss) == pytest.approx(float(stock.loss), rel=1e-6)


def test_labels_may_be_positional():
    model, inputs = tiny(), batch()
    with patched(model), no_logits(model.lm_head):
        model(inputs["input_ids"], None, None, None, inputs["labels"])


def test_generate_is_unchanged():
    model, ids = tiny(), batch()["input_ids"]
    model.eval()
    expected = generated(model, ids)
    with patched(model, eval_logits=False):
        assert generated(model, ids) == expected


def test_a_checkpoint_is_the_same_files(tmp_path):
    model = tiny(tied=True)
    model.save_pretrained(str(tmp_path / "stock"))
    with patched(model):
        step(model, batch())
        model.save_pretrained(str(tmp_path / "patched"))
    stock, saved = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("stock", "patched")
    )
    assert len(stock) >= 2 and saved == stock


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_patched_llama_exports(tmp_path, everywhere):
    model, ids = tiny(), batch()["input_ids"]
    model.eval()
    expected = model(ids)[0]
    with patched(None if everywhere else model):
        spec = [paddle.static.InputSpec([None, None], "int64", "input_ids")]
        paddle.jit.save(model, str(tmp_path / "llama"), input_spec=spec)
        if not everywhere:
            model.train()
            assert model(**batch())[1] is None
    np.testing.assert_allclose(paddle.jit.load(str(tmp_path / "llama"))(ids), expected, atol=1e-5)


@pytest.mark.parametrize("full_graph", [False, True])
def test_to_static_after_patching_keeps_the_gradients(full_graph):
    model = tiny("Llama", num_hidden_layers=1)
    expected = step(model, batch())
    with patched(model):
        paddle.jit.to_static(model, full_graph=full_graph, backend=None)
        assert_same(step(model, batch()), expected)


def test_a_perfectly_predicted_token_counts():
    model, ids = tiny(), batch(1)["input_ids"]
    model.lm_head.weight.set_value(model.lm_head.weight * 100)
    logits = model(ids)[0]
    labels = logits.argmax(-1)
    labels[0, 0] = logits[0, 0].argsort()[-2]
    log_probs = log_softmax(logits.numpy().astype("float64"), -1)
    each = -np.take_along_axis(log_probs, labels.numpy()[..., None], -1)
    assert float(model(ids, labels=labels)[0]) > 1.1 * float(each.mean()) > 0
    with patched(model):
        assert float(model(ids, labels=labels)[0]) == pytest.approx(float(each.mean()), rel=1e-5)


def test_a_batch_without_labels_adds_nothing():
    model, inputs = tiny("Mistral"), batch()
    inputs["labels"][:] = -100
    assert np.isnan(float(model(**inputs)[0]))
    with patched(model):
        assert not any(value.any() for value in step(model, inputs).values())


@pytest.mark.parametrize("family", ["GPT", "Bloom"])
def test_a_criterions_loss_mask_is_kept(family):
    model, inputs = tiny(family, True), batch(ignore_index=1)
    mask = paddle.rand([3 * LENGTH]) * (paddle.arange(3 * LENGTH) % 3 > 0).astype("float32")
    model.criterion.register_forward_pre_hook(lambda layer, arguments: (*arguments, mask))
    assert_patch_matches(model, inputs)


def lora(model):
    config = LoRAConfig(target_modules=[".*q_proj.*", ".*up_proj.*"], r=2, dtype="float32")
    return randomise(LoRAModel(model, config))


def test_lora_is_fused_when_patched_after_wrapping():
    assert_patch_matches(lora(tiny(tied=True)), batch())


def test_lora_is_fused_when_patched_before_wrapping():
    model = tiny()
    with patched(model), no_logits(model.lm_head):
        wrapped = lora(model)
        fused = step(wrapped, batch())
    assert wrapped(**batch())[1] is not None
    assert all("lora" in name for name in fused.keys() - {"loss"})
    assert_same(fused, step(wrapped, batch()))


def test_a_deep_copy_trains_its_own_weights():
    model = tiny()
    with patched(model):
        twin = randomise(copy.deepcopy(model), seed=1)
    with no_logits(twin.lm_head):
        assert_same(step(twin, batch()), step(tiny(seed=1), batch()))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_sparse_grad_is_passed_on(monkeypatch):
    model, seen = tiny(), []

    def spy(**keywords):
        seen.append(keywords["sparse_grad"])
        return tp.linear_cross_entropy(**keywords)

    expected = step(model, batch())
    monkeypatch.setattr(losses, "linear_cross_entropy", spy)
    with patched(model, sparse_grad=2**-4) as handle:
        found = gradients(model, model(**batch())[0])
    assert seen == [2**-4] and "sparse_grad=0.0625" in str(handle)
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-6)


def test_an_error_leaves_the_model_usable():
    model, inputs = tiny(), batch()
    with patched(model):
        with pytest.raises(ValueError, match=f"labels holds {VOCAB}"):
            model(inputs["input_ids"], labels=paddle.full_like(inputs["labels"], VOCAB))
        assert model(inputs["input_ids"])[0].shape == [3, LENGTH, VOCAB]


def test_a_lora_models_inside_is_reported_truly():
    wrapped = lora(tiny())
    with patched(wrapped.model) as handle:  # the wrapper holds the old `forward`
        assert wrapped(**batch())[1] is not None
    assert "no loss has reached the patch" in str(handle)


def test_the_handle_reports_and_undoes_once():
    model = tiny()
    first = tp.patch(model)
    assert isinstance(first, tp.Patch)
    model(**batch())
    assert "LlamaForCausalLM: 1 of 1 losses were fused" in str(first)
    with pytest.raises(ValueError, match="patched already"):
        tp.patch(model)
    first.undo()
    with patched(model):
        first.undo()
        assert "undone" in str(first) and model(**batch())[1] is None


class Scaled(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        return self.criterion(2 * self.lm_head(self.llama(input_ids)[0]), labels)


class PassesOn(transformers.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


@pytest.mark.parametrize("cls", [Scaled, PassesOn])
def test_a_subclass_is_fused(cls):
    assert_patch_matches(randomise(cls(tiny().config)), batch())


def test_class_weights_on_the_criterion_count():
    model = tiny()
    unweighted, weight = step(model, batch())["loss"], paddle.linspace(0.5, 3, VOCAB)
    model.criterion.loss_func = paddle.nn.CrossEntropyLoss(weight, reduction="none")
    assert step(model, batch())["loss"] > 1.3 * unweighted
    assert_patch_matches(model, batch())


def test_a_hook_that_scales_the_logits_counts():
    model = tiny()
    model.lm_head.register_forward_post_hook(
        lambda layer, inputs, z: z * 3 if isinstance(z, paddle.Tensor) else z
    )
    assert_patch_matches(model, batch())


def test_a_static_model_is_refused_and_left_alone():
    model = paddle.jit.to_static(tiny())
    before = set(vars(model))
    with pytest.raises(ValueError, match="replaced by to_static"):
        tp.patch(model)
    assert set(vars(model)) == before
