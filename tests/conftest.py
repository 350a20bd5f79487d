"""A test marked `on(...)` runs on those layouts; any other runs in one process.

A layout is a number of tensor-parallel ranks, or a name from `layouts.py`. `test_ranks.py` starts
one launch for each, in which every rank runs pytest over that layout's tests.
"""

import os
from collections import defaultdict
from pathlib import Path

import paddle
import pytest

import paddle_tp as tp

LAYOUT = os.environ.get("PADDLE_TP_TEST_LAYOUT", "1")


def pytest_configure(config):
    config.addinivalue_line("markers", "on(*layouts): the layouts on which the test runs")


def pytest_collection_modifyitems(config, items):
    # Collecting is slow on a crowded machine, so a launch is told which files concern it.
    config.files_by_layout = defaultdict(set)
    for item in items:
        if marker := item.get_closest_marker("on"):
            for layout in marker.args:
                config.files_by_layout[str(layout)].add(str(item.path))

    def runs_here(item):
        marker = item.get_closest_marker("on")
        return LAYOUT in map(str, marker.args if marker else [1])

    items[:] = filter(runs_here, items)


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One folder for the main process and for every launch."""
    if "PADDLE_TP_TEST_FOLDER" not in os.environ:
        os.environ["PADDLE_TP_TEST_FOLDER"] = str(tmp_path_factory.mktemp("shared"))
    return Path(os.environ["PADDLE_TP_TEST_FOLDER"])


@pytest.fixture
def group():
    return tp.tensor_parallel_group()


@pytest.fixture(params=["portable", "cpu"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    paddle.seed(0)
