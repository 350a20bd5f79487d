"""The undo log, the tree walker and the rows of the overrides table."""

import copy
import pickle
import sys
import threading
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace

import pytest

from paddle_tp._overrides.rows import Row, around
from paddle_tp._paddle.names import MissingNameError
from paddle_tp._tree import leaves, map_leaves
from paddle_tp._undo import UndoLog

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True, slots=True)
class Doubling:
    x: float
    twice: float = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "twice", 2 * self.x)


@dataclass
class Output(OrderedDict):
    loss: float = None
    logits: float = None

    def __post_init__(self):
        self.update(loss=self.loss, logits=self.logits)


def test_leaves_are_replaced_in_order_and_only_their_containers_copied():
    untouched = ["text"]
    tree = [Pair(1.0, untouched), defaultdict(list, {0: 2.0}), Doubling(3.0), Output(4.0, 5.0)]
    tree.append(tree)
    assert list(leaves(tree, float)) == [1.0, 2.0, 3.0, 6.0, 4.0, 5.0]
    new = map_leaves(tree, float, lambda x: None if x == 5 else x + 10)
    assert [type(x) for x in new] == [type(x) for x in tree]
    assert new[0] == (11.0, untouched) and new[0].second is untouched
    assert (new[1], new[2].x, new[2].twice) == ({0: 12.0}, 13.0, 16.0)
    assert (dict(new[3]), new[3].loss, new[3].logits) == ({"loss": 14.0}, 14.0, None)
    assert list(leaves(tree, lambda x: type(x) is float and x > 4)) == [6.0, 5.0]
    assert map_leaves(tree, float, lambda x: x) is tree


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_log_undoes_the_copy_alone(clone):
    module, calls = ModuleType("shared"), []
    model = SimpleNamespace(size=1000, log=UndoLog(), other=UndoLog(copied=False))
    model.log.set(model, "size", 2000)
    model.log.set(model, "added", [])
    model.log.set(module, "flag", True)
    model.log.on_undo(lambda: calls.append("undone"))
    model.hooks = ["ours"]
    model.log.on_undo(model.hooks.remove, "ours")
    model.other.set(model, "kept", True)
    twin = clone(model)
    twin.log.undo()
    twin.other.undo()
    assert (twin.size, hasattr(twin, "added"), twin.kept) == (1000, False, True)
    assert (model.size, module.flag, calls) == (2000, True, [])
    assert (twin.hooks, model.hooks) == ([], ["ours"])
    model.log.undo()
    assert (model.size, hasattr(module, "flag"), calls) == (1000, False, ["undone"])


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "some_library.py").write_text("def one():\n    return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield "some_library"
    sys.modules.pop("some_library", None)


plus_one = around(lambda stock: stock() + 1)


def test_a_row_is_applied_once_and_whole(library):
    broken = Row("adding", (f"{library}:one", f"{library}:Gone.two"), "", "")
    with pytest.raises(MissingNameError, match=r"some_library\.Gone\.two for adding"):
        broken.replace(plus_one)
    row, module = Row("adding", (f"{library}:one",), "", ""), sys.modules[library]
    row.replace(plus_one)
    row.replace(plus_one)
    assert (module.one(), row.is_applied, broken.is_applied) == (2, True, False)
    row.revert()
    assert module.one() == 1


def test_a_row_waits_for_its_module(library):
    row, log, finders = Row("adding", (f"{library}:one",), "", ""), UndoLog(), list(sys.meta_path)
    row.on_import(lambda module: row.replace(plus_one, log=log, module=module.__name__), log)
    assert library not in sys.modules and __import__(library).one() == 2
    log.undo()
    assert sys.modules[library].one() == 1 and sys.meta_path == finders


def test_a_row_for_a_call_holds_until_the_last_thread_leaves(library):
    row, entered, leave = Row("", (f"{library}:one",), "", ""), threading.Event(), threading.Event()

    def call():
        with row.during(lambda log: row.replace(plus_one, log=log)):
            entered.set()
            leave.wait(60)

    with row.during(lambda log: row.replace(plus_one, log=log)):
        (thread := threading.Thread(target=call)).start()
        entered.wait(60)
    assert sys.modules[library].one() == 2
    leave.set()
    thread.join()
    assert sys.modules[library].one() == 1
