"""A tiny model of each PaddleFormers class that has a language-model loss."""

import pytest

from support import every_class
from support.steps import batch
from support.tiny_formers import tiny

CLASSES = every_class.classes_with_labels("paddleformers")
CAUSES = {"Qwen3VLMoeForConditionalGeneration": "Provider"}  # it is built by PaddleFleet


def build(name):
    return tiny(CLASSES[name].__module__.split(".")[2], name), batch() | {"return_dict": True}


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_is_fused_or_says_why_not(name):
    every_class.assert_as_documented("PaddleFormers", name, lambda: build(name), CAUSES)


def test_the_docs_list_these_classes_and_nine_in_ten_are_fused():
    every_class.assert_docs_list_nothing_else("PaddleFormers", CLASSES)
