"""Lets PaddleFormers' models load and train on a CPU.

Several import GPU-only packages at the top of their files, for classes other than those tested.
Those imports get placeholders, which no tested code calls.
"""

import copy
import sys
from types import ModuleType

import paddle
import paddleformers.trainer.trainer  # noqa: F401 - it must see that they are absent
import pytest


class Placeholder(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        absent = {
            "transform_rules": {},
            "is_available": staticmethod(lambda *args, **kwargs: False),
        }
        return type(name, (), absent)


for name in (
    "paddleformers.transformers.fused_a2a",
    "paddleformers.transformers.gpt_provider",
    "paddleformers.transformers.qwen3_vl.modeling_fleet",
    "paddleformers.triton_kernels",
):
    sys.modules[name] = Placeholder(name)


@pytest.fixture(autouse=True)
def nothing_to_wait_for(monkeypatch):
    """The Trainer waits for the device between accumulated steps, which raises on a CPU."""
    monkeypatch.setattr(paddle.device, "synchronize", lambda device=None: None)


@pytest.fixture
def fleets_strategy(monkeypatch):
    """A copy that the test may change."""
    fleet = paddle.distributed.fleet.fleet
    monkeypatch.setattr(
        fleet, "_user_defined_strategy", copy.deepcopy(fleet._user_defined_strategy)
    )
