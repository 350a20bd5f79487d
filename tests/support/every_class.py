"""Finds each class of a library that takes labels, and compares it with and without the patch."""

import importlib
import inspect
import random
import re
import warnings
from pathlib import Path

import numpy as np
import paddle
import pytest

from support.steps import assert_same, gradients, patched

DOCS = Path(__file__).parents[2] / "docs" / "models.md"
OTHER_TASKS = re.compile("Classification|QuestionAnswering|MultipleChoice|RelationExtraction")


def classes_with_labels(library):
    """By name, from `transformers/*/modeling*.py`, without the auto-parallel and Pipe variants."""
    package = importlib.import_module(f"{library}.transformers")
    base = importlib.import_module(f"{library}.transformers.model_utils").PretrainedModel
    found = {}
    for path in sorted(Path(package.__file__).parent.glob("*/modeling*.py")):
        if re.search("auto|network|_pp|fleet", f"{path.parent.name}/{path.stem}"):
            continue
        if "label" not in path.read_text("utf-8"):
            continue
        module = importlib.import_module(f"{package.__name__}.{path.parent.name}.{path.stem}")
        for name, cls in vars(module).items():
            own = inspect.isclass(cls) and (cls.__module__, cls.__name__) == (module.__name__, name)
            wanted = own and issubclass(cls, base) and not OTHER_TASKS.search(name)
            if wanted and any("label" in key for key in inspect.signature(cls.forward).parameters):
                found.setdefault(name, cls)
    return found


def documented(library, heading):
    """The class names that docs/models.md lists under subheadings that start with `heading`."""
    section = DOCS.read_text("utf-8").split(f"\n## {library}\n")[1].split("\n## ")[0]
    text = "".join(part for part in section.split("\n### ") if part.startswith(heading))
    return set(re.findall(r"`([A-Z]\w+)`", text))


def seeded_loss(model, inputs):
    paddle.seed(0)  # for dropout
    np.random.seed(0)  # for BigBird's random attention
    random.seed(0)  # for LayerDrop
    output = model(**{name: x.clone() if paddle.is_tensor(x) else x for name, x in inputs.items()})
    if isinstance(output, dict):
        output = output["loss"]
    if isinstance(output, tuple | list):
        output = next(x for x in output if paddle.is_tensor(x) and x.size == 1)
    return output


def seeded_step(model, inputs):
    found = gradients(model, seeded_loss(model, inputs))
    return {name: value for name, value in found.items() if value.size}


def outcome(build):
    """ "Fused", "Not fused" or "Cannot train", and the cause. The result is the stock one."""
    try:
        model, inputs = build()
        expected = seeded_step(model, inputs)
    except Exception as error:
        return "Cannot train", f"{type(error).__name__}: {error}"
    with patched(model) as handle, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(seeded_step(model, inputs), expected)
    causes = [str(each.message) for each in caught if "paddle_tp.patch" in str(each.message)]
    if causes:
        return "Not fused", causes[0]
    assert re.search(r": ([1-9]\d*) of \1 losses were fused$", str(handle)), handle
    return "Fused", ""


def assert_as_documented(library, name, build, causes):
    """`causes` has words from the warning or the stock error of each class that is not fused."""
    kind, cause = outcome(build)
    if (kind == "Fused") == (name in causes) or not re.search(causes.get(name, ""), cause):
        pytest.fail(f"{name}: {kind}. {cause[:300]}", pytrace=False)
    assert name in documented(library, kind), f"docs/models.md must list {name} under {kind}."


def assert_docs_list_nothing_else(library, names):
    fused, unfused, broken = (
        documented(library, kind) for kind in ("Fused", "Not fused", "Cannot train")
    )
    assert sorted([*fused, *unfused, *broken]) == sorted(names)
    assert len(fused) >= 0.9 * (len(fused) + len(unfused))
