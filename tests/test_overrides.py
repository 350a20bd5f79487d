"""Without one of Paddle's private names, only the feature that needs it fails, and names it."""

import re
import subprocess
import sys
import warnings
from pathlib import Path

import paddle
import pytest
from paddle.distributed import fleet

import paddle_tp as tp
from paddle_tp._overrides import report, rows, table
from paddle_tp._paddle.names import MissingNameError, lookup
from paddle_tp.comm import guards

ROOT = Path(__file__).parent.parent
SOURCES = {path: path.read_text() for path in (ROOT / "paddle_tp").rglob("*.py")}


def definition(target):
    """The module-level name under a target, which a new release may rename."""
    module, _, path = target.partition(":")
    return f"{module}:{path.partition('.')[0]}"


def private_names():
    """All that the table and `lookup` name in `paddle.distributed`."""
    targets = [target for row in table.ROWS for target in row.targets]
    read = [x for text in SOURCES.values() for x in re.findall(r'"(paddle[\w.]*:[\w.]+)"', text)]
    names = {definition(x) for x in targets + read if x.startswith("paddle.distributed.")}
    return sorted(name for name in names if not name.endswith(("*", "?")))


def take_away(name, patch):
    module, _, attribute = name.partition(":")
    patch.delattr(lookup(f"{module}:", "this test"), attribute)
    for row in table.ROWS:
        if name in map(definition, row.targets):
            patch.delitem(rows._lasting, row, raising=False)


def failures(features):
    """By feature, the name that it missed."""
    missed = {}
    for feature, use in features.items():
        try:
            use()
        except MissingNameError as error:
            assert error.target.replace(":", ".") in str(error)
            missed[feature] = definition(error.target)
    return missed


def head(**options):
    weight = paddle.zeros([3, 4])
    weight.stop_gradient = False
    loss = tp.linear_cross_entropy(paddle.ones([2, 3]), weight, paddle.arange(2), **options)
    loss.backward()
    return float(loss)


def unchecked():
    with tp.unchecked():
        pass


def test_this_paddle_has_every_target():
    assert report.missing_names() == []


def test_in_one_process_the_head_outlives_each_name(monkeypatch):
    expected, names = head(), private_names()
    assert len(names) > 25
    for name in names:
        with monkeypatch.context() as patch:
            take_away(name, patch)
            assert head() == expected
            in_table = any(name in map(definition, row.targets) for row in table.ROWS)
            assert not in_table or name.replace(":", ".") in "\n".join(report.summary())
            needed = name in map(definition, table.RECOMPUTE.targets)
            assert failures({"unchecked": unchecked}) == ({"unchecked": name} if needed else {})


@pytest.mark.on("tensor2-pipeline2")
def test_on_ranks_only_the_feature_that_needs_a_name_fails(group, monkeypatch):
    x = paddle.ones([2, 2])
    x.stop_gradient = False
    features = {
        "head": lambda: head(group=group),
        "layer": lambda: tp.nn.RowParallelLinear(4, 2),
        "unchecked": unchecked,
        "copy": lambda: tp.comm.copy(x, group),
        "gather": lambda: tp.comm.gather(x, group, -1),
        "token slices": lambda: tp.comm.all_gather(x, group),
        "stage 1": lambda: guards.is_reduced_to_owner(x),
    }
    needs = {
        "RecomputeFunction": "unchecked",
        "_HPRecomputeFunction": "unchecked",
        "_recompute_without_reentrant": "unchecked",
        "_c_identity": "copy",
        "_c_concat": "gather",
        "TensorParallel": "token slices",
        "_p2p_helper": "token slices",
        "DygraphShardingOptimizer": "stage 1",
        "DygraphShardingOptimizerV2": "stage 1",
    }
    installed = *guards.GUARDS, table.FLEET_LAYERS, table.OPTIMIZER_WRAPPERS, table.PIPELINE_STAGES
    guarded = {definition(target) for row in installed for target in row.targets}
    for name in private_names():
        if not name.startswith(fleet.__name__) or name.endswith(":_HYBRID_PARALLEL_GROUP"):
            continue  # without Paddle's groups there are no ranks
        with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            take_away(name, patch)
            feature = needs.get(name.partition(":")[2])
            assert failures(features) == ({feature: name} if feature else {})
            guards.install(on_every_rank=True)
        said = any(name.replace(":", ".") in str(warning.message) for warning in caught)
        assert said == (name in guarded)


@pytest.mark.slow
def test_the_head_needs_nothing_of_fleet_and_changes_nothing():
    script = """
import os, sys, paddle, paddle.distributed.fleet
for name in [name for name in sys.modules if name.startswith("paddle.distributed.fleet.")]:
    sys.modules[name] = None
for name in [name for name in vars(paddle.distributed.fleet) if not name.startswith("__")]:
    delattr(paddle.distributed.fleet, name)
def snapshot():
    modules = [m for name, m in list(sys.modules.items()) if m and name.split(".")[0] == "paddle"]
    classes = [x for m in modules for x in list(vars(m).values()) if issubclass(type(x), type)]
    spaces = [*modules, paddle.base.core.eager, *classes]
    return {(id(s), k): v for s in spaces for k, v in list(vars(s).items())}
hidden, labels = paddle.ones([2, 3]), paddle.arange(2)
weight = paddle.create_parameter([3, 4], "float32")
before, environment = snapshot(), dict(os.environ)
import paddle_tp as tp
for backend in (None, "portable"):
    tp.linear_cross_entropy(hidden, weight, labels, backend=backend).backward()
    tp.linear_log_probs(hidden, weight, labels, backend=backend)
    tp.linear_top_k(hidden, weight, 2, backend=backend)
tp.count_tokens(labels)
after = snapshot()
changed = [k for k, v in before.items() if after[k] is not v and callable(v)]
assert not changed and os.environ == environment, changed
from paddle_tp._overrides import table
assert not any(row.is_applied for row in table.ROWS)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()


def test_every_row_is_used():
    code = "".join(text for path, text in SOURCES.items() if path.name != "table.py")
    names = [name for name, row in vars(table).items() if row in table.ROWS and row.targets]
    assert [name for name in names if not re.search(rf"table\.{name}\b", code)] == []


def test_the_manual_shows_the_table():
    page = (ROOT / "docs" / "overrides.md").read_text()
    assert page == report.manual(page), "Run python -m paddle_tp._overrides.report."
