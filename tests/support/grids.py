"""The grid of this launch, and which block of a dense array a rank holds on it."""

import functools

import numpy as np

import paddle_tp as tp
from paddle_tp.comm import Layout


@functools.cache
def grid_layout():
    """Made once, since each new grid creates process groups."""
    group = tp.tensor_parallel_group()
    return Layout.cube() if group and group.nranks == 8 else Layout.square()


def block(layout, splits):
    """Cuts a dense array by this rank's coordinates, apart from the package's own helpers."""
    sizes, group = layout.grid.sizes, tp.tensor_parallel_group()
    place = np.unravel_index(group.rank if group else 0, list(sizes.values()))
    place = dict(zip(sizes, place, strict=True))

    def cut(array):
        for axis, names in enumerate(splits):
            for name in names:
                array = np.array_split(array, sizes[name], axis)[place[name]]
        return array

    return cut


def cuts_of(layout, ndim=2):
    """For X, W, the bias and Y, as the layouts' table has them."""
    inner = [()] * (ndim - 2)
    if len(layout.tokens) == 1:
        table = ["r", *inner, "c"], ["r", "c"], ["c"], ["r", *inner, "c"]
    else:
        (w, i), o = layout.tokens, layout.features
        table = [w + i, *inner, o], [o, i + w], [i], [w + o, *inner, i]
    return [block(layout, splits) for splits in table]
