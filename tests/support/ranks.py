"""A pytest plugin that runs a test marked `on(2, "pipeline2")` on real ranks.

Each test and layout is one item, such as `test_x[on_2]`. The chosen items of a layout share one
launch, in which every rank runs pytest over them. An item passes if it passes on every rank.
"""

import contextlib
import faulthandler
import io
import os
import queue
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import pytest

from paddle_tp._tools.launch import CommandError, launch
from support import layouts

LAYOUT = "PADDLE_TP_TEST_LAYOUT"  # set on the ranks
SECONDS_A_TEST = 400
SECONDS_A_LAUNCH = 1500
PATIENCE = 20  # seconds for which a rank that has failed a test waits for the others to end it
_LAUNCHES = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--on", action="append", metavar="LAYOUT", help="run only on these layouts")


def pytest_configure(config):
    config.stash[_LAUNCHES] = {}
    for layout in config.getoption("on") or ():
        _checked(layout, "--on")


@pytest.fixture(autouse=True)
def running_on(request):
    """The name of this test's layout."""
    return getattr(request, "param", "1")


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    names = _layouts_of(metafunc.definition)
    for mark in metafunc.definition.iter_markers("parametrize"):
        for value in mark.args[1] if isinstance(mark.args[1], list | tuple) else ():
            names += _named(getattr(value, "marks", ()))
    names = [_checked(name, metafunc.definition.nodeid) for name in dict.fromkeys(names)]
    if names != ["1"]:
        metafunc.parametrize("running_on", names, indirect=True, ids="on_{}".format)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector):
    made = yield
    if not isinstance(made, list):
        return made
    here, items = os.environ.get(LAYOUT, "1"), []
    for item in made:
        layout = item.callspec.params.get("running_on", "1") if hasattr(item, "callspec") else "1"
        if layout not in _layouts_of(item):
            continue
        if layout.startswith("device") and item.callspec.params.get("backend") in ("cpu", "cuda"):
            continue
        if layout == here:
            items.append(item)
        elif here == "1":
            items.append(RankTest.from_parent(collector, layout=layout, function=item))
    return items


def pytest_collection_modifyitems(config, items):
    """The tests of one process first, since they answer soonest, and then layout by layout."""
    if chosen := config.getoption("on"):
        items[:] = [item for item in items if getattr(item, "layout", "1") in chosen]
    items.sort(key=lambda item: item.order if isinstance(item, RankTest) else (0, ""))


def pytest_sessionfinish(session):
    for running in session.config.stash[_LAUNCHES].values():
        running.stop()


def _checked(layout, where):
    if layout != "1" and layout not in layouts.LAYOUTS:
        known = ", ".join(["1", *layouts.LAYOUTS])
        raise pytest.UsageError(f"{where} names the layout {layout!r}, which is none of {known}.")
    return layout


def _named(marks):
    """The layouts of the last `on` mark, so that a parameter's overrides its function's."""
    found = [mark.args for mark in marks if mark.name == "on"]
    return [str(layout) for layout in found[-1]] if found else []


def _layouts_of(node):
    return _named(mark for each in node.listchain() for mark in each.own_markers) or ["1"]


class RankTest(pytest.Item):
    """Stands for a test in the process that starts its ranks."""

    def __init__(self, *, layout, function, **keywords):
        super().__init__(name=function.name, nodeid=function.nodeid, **keywords)
        self.layout, self.key, self._place = layout, self.nodeid, function.reportinfo()
        self.order = layouts.ranks_of(layout), layout
        for mark in function.own_markers:
            if mark.name not in ("parametrize", "usefixtures", "xfail"):
                self.add_marker(getattr(pytest.mark, mark.name)(*mark.args, **mark.kwargs))
        if layouts.ranks_of(layout) >= 4:
            self.add_marker(pytest.mark.large)
        if self.config.pluginmanager.hasplugin("xdist"):
            self.add_marker(pytest.mark.xdist_group(f"layout-{layout}"))

    def runtest(self):
        launches = self.config.stash[_LAUNCHES]
        if self.layout not in launches or launches[self.layout].broken:
            items = self.session.items[self.session.items.index(self) :]
            peers = [item for item in items if getattr(item, "layout", None) == self.layout]
            launches[self.layout] = Launch(self.layout, peers, self.config)
        outcomes = launches[self.layout].outcomes_of(self.key)
        for rank, (outcome, text) in outcomes.items():
            if outcome == "failed":
                pytest.fail(f"Rank {rank}: {text}", pytrace=False)
        for outcome, text in outcomes.values():
            if outcome == "skipped":
                pytest.skip(text)

    def reportinfo(self):
        return *self._place[:2], self.name


class Launch:
    """Runs in a thread, so that each item is reported as soon as its ranks have ended it."""

    def __init__(self, layout, items, config):
        self.ranks, self.broken = layouts.ranks_of(layout), False
        self._folder = tempfile.TemporaryDirectory(prefix="paddle-tp-test-")
        self._events, self._outcomes = queue.Queue(), defaultdict(dict)
        settings = {
            "layout": layout,
            "tests": [item.key for item in items],
            "files": sorted({str(item.path) for item in items}),
            "arguments": [f"--rootdir={config.rootpath}", "-c", str(config.inipath)],
            "folder": self._folder.name,
        }
        self._last = settings["tests"][-1]
        environment = layouts.environment(layout, self._folder.name)
        self._thread = threading.Thread(target=self._run, args=(settings, environment))
        self._thread.start()

    def _run(self, settings, environment):
        ending = {"error": None}
        try:
            launch(
                "support.ranks:run_tests",
                settings,
                self.ranks,
                self._events.put,
                timeout=SECONDS_A_LAUNCH,
                environment=environment,
                path=str(Path(__file__).parents[1]),
            )
        except CommandError as error:
            ending["error"] = str(error)
        finally:
            self._events.put(ending)

    def outcomes_of(self, test):
        """By rank. The last test also answers for a clean exit of the ranks."""
        outcomes = self._outcomes[test]
        while len(outcomes) < self.ranks or test == self._last:
            event = self._events.get()
            if "test" in event:
                self._outcomes[event["test"]][event["rank"]] = event["outcome"], event["text"]
                continue
            self.broken = True
            if event["error"] or len(outcomes) < self.ranks:
                outcomes["?"] = "failed", event["error"] or "The ranks did not run this test."
            break
        return outcomes

    def stop(self):
        Path(self._folder.name, "stop").touch()
        self._thread.join()
        self._folder.cleanup()


def run_tests(settings, report):
    """The job of each rank."""
    os.environ[LAYOUT] = settings["layout"]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    layouts.start(settings["layout"])
    arguments = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = pytest.main(
            [*arguments, *settings["arguments"], *settings["files"]], [OnRank(settings, report)]
        )
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise CommandError(output.getvalue())


class OnRank:
    def __init__(self, settings, report):
        self.tests, self.folder, self.send = settings["tests"], Path(settings["folder"]), report
        self.ranks = layouts.ranks_of(settings["layout"])
        self.log = os.dup(sys.__stderr__.fileno())  # before pytest captures it
        faulthandler.enable(self.log)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        by_id = {item.nodeid: item for item in items}
        items[:] = [by_id[test] for test in self.tests if test in by_id]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        if (self.folder / "stop").exists():
            os._exit(1)
        self.outcome = {"test": item.nodeid, "outcome": "passed", "text": ""}
        faulthandler.dump_traceback_later(SECONDS_A_TEST, exit=True, file=self.log)
        result = yield
        faulthandler.cancel_dump_traceback_later()
        self.send(self.outcome)
        self._go_on_together(self.folder / str(self.tests.index(item.nodeid)))
        return result

    def pytest_runtest_logreport(self, report):
        if not report.passed and self.outcome["outcome"] != "failed":
            self.outcome |= {"outcome": report.outcome, "text": report.longreprtext}

    def _go_on_together(self, ended):
        """A rank that failed may have left the others inside a collective. That ends the launch."""
        with ended.open("ab", buffering=0) as marks:
            marks.write(b".")
        deadline = time.monotonic() + PATIENCE
        while self.outcome["outcome"] == "failed" and ended.stat().st_size < self.ranks:
            if time.monotonic() > deadline:
                os._exit(1)
            time.sleep(0.05)
