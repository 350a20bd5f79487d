"""A tiny model of each PaddleNLP class that has a language-model loss."""

from functools import partial

import pytest

from support import every_class
from support.tiny_classes import CLASSES, build

CAUSES = {
    "DebertaForMaskedLM": "post_init",
    "DebertaV2ForMaskedLM": "post_init",
    "DeepseekV2ForCausalLM": "shape of input",
    "DeepseekV3ForCausalLM": "shape of input",
    "ErnieHealthForTotalPretraining": "the model applies",
    "FunnelForMaskedLM": "cannot reshape",  # it returns its logits in place of its loss
    "ReformerForMaskedLM": "_ReversibleFunction",
    "ReformerModelWithLMHead": "_ReversibleFunction",
    "VisualGLMModel": "layernorm",
}


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_is_fused_or_says_why_not(name):
    every_class.assert_as_documented("PaddleNLP", name, lambda: build(name), CAUSES)


def test_the_docs_list_these_classes_and_nine_in_ten_are_fused():
    every_class.assert_docs_list_nothing_else("PaddleNLP", CLASSES)


def test_the_classes_with_a_shim_need_it(monkeypatch):
    monkeypatch.undo()
    names = every_class.documented("PaddleNLP", "Fused, with a shim")
    assert {every_class.outcome(partial(build, name))[0] for name in names} == {"Cannot train"}
