"""A test runs in one process, unless it is marked `on(...)`: see `support/ranks.py`."""

import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import paddle
import pytest

import paddle_tp as tp
from paddle_tp.comm import token_slices

pytest_plugins = ["support.ranks"]
FOLDER = "PADDLE_TP_TEST_FOLDER"


def pytest_configure(config):
    if FOLDER not in os.environ:  # workers and ranks inherit it
        os.environ[FOLDER] = tempfile.mkdtemp(prefix="paddle-tp-shared-")
        config.add_cleanup(partial(shutil.rmtree, os.environ[FOLDER], ignore_errors=True))


def pytest_generate_tests(metafunc):
    chosen = any(
        "backend" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")
    )
    if "backend" in metafunc.fixturenames and not chosen:
        only = metafunc.definition.get_closest_marker("backends")
        backends = list(only.args) if only else ["portable", "cpu"]
        if metafunc.definition.get_closest_marker("also_on_cuda"):
            backends.append(pytest.param("cuda", marks=pytest.mark.on(1)))
        metafunc.parametrize("backend", backends, indirect=True)


@pytest.fixture(scope="session")
def shared_folder():
    """One folder for all processes of this run, ranks included."""
    return Path(os.environ[FOLDER])


@pytest.fixture
def folder(shared_folder, request):
    """One for each test and layout, which all ranks see."""
    return shared_folder / request.node.name


@pytest.fixture
def group():
    return tp.tensor_parallel_group()


@pytest.fixture
def backend(request, monkeypatch):
    """A back end's name. "cuda" runs in Triton's interpreter: see `support/gpu.py`."""
    if request.param != "cuda":
        yield request.param
        return
    pytest.importorskip("triton")
    from support.gpu import cuda_backend

    with cuda_backend(monkeypatch):
        yield "cuda"


@pytest.fixture(autouse=True)
def seeded():
    paddle.seed(0)


@pytest.fixture(autouse=True)
def no_tokens_split_yet():
    """As in a new process."""
    if (group := tp.tensor_parallel_group()) is not None:
        vars(group).pop(token_slices._RECORD, None)
