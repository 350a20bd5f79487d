"""The layouts that tests run on. Each costs one launch, so add one only if none of these serves."""

import math

import paddle_tp as tp
from support import plugin

# The keywords of `paddle_tp.init`. "1" is the process that pytest runs in, without `init`.
# All ranks are strict, so they behave as NCCL ranks do, except those of "plain".
# Those of "device..." run on the plug-in in `support/plugin`, and "device1" without `init`.
LAYOUTS = {
    "2": {"tensor": 2},
    "3": {"tensor": 3},
    "4": {"tensor": 4},
    "8": {"tensor": 8},
    "9": {"tensor": 9},
    "data2": {"data": 2},
    "sharding2": {"sharding": 2},
    "sharding2-tensor2": {"sharding": 2, "tensor": 2},
    "pipeline2": {"pipeline": 2},
    "pipeline4": {"pipeline": 4},
    "tensor2-pipeline2": {"tensor": 2, "pipeline": 2},
    "data2-tensor2-pipeline2": {"data": 2, "tensor": 2, "pipeline": 2},
    "tensor4-pipeline2": {"tensor": 4, "pipeline": 2},
    "plain": {"tensor": 2, "pipeline": 2},
    "device1": {},
    "device2": {"tensor": 2},
    "device-data2": {"data": 2},
    "device-pipeline2": {"pipeline": 2},
}


def ranks_of(layout):
    return math.prod(LAYOUTS[layout].values())


def environment(layout, folder):
    return plugin.environment(folder) if layout.startswith("device") else {}


def start(layout):
    """What each rank of a launch does before its first test."""
    assert plugin.on_device() == layout.startswith("device")
    if LAYOUTS[layout]:
        tp.init(**LAYOUTS[layout], strict=layout != "plain")
