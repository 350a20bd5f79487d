"""Which back end a call gets, and when the choice is worth a warning."""

import warnings

import pytest

from paddle_tp.kernels import select
from paddle_tp.kernels.cpu import library


@pytest.fixture
def no_kernel(monkeypatch):
    monkeypatch.setattr(select, "load_library", library.load_library.__wrapped__)
    monkeypatch.setattr(library.importlib.util, "find_spec", lambda name: None)


def chosen_twice(name, dtype):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        names = {select.select_backend(name, dtype, "cpu").name for _ in range(2)}
    return names, [str(warning.message) for warning in shown]


def test_a_missing_kernel_warns_once_with_the_remedy(no_kernel):
    names, (message,) = chosen_twice(None, "float32")
    assert names == {"portable"} and "Install a C compiler" in message


@pytest.mark.parametrize(("name", "dtype"), [("portable", "float32"), (None, "float64")])
def test_no_warning_where_the_kernel_would_not_have_served(no_kernel, name, dtype):
    assert chosen_twice(name, dtype) == ({"portable"}, [])


def test_the_kernel_is_chosen_in_silence():
    assert chosen_twice(None, "bfloat16") == ({"cpu"}, [])
