"""`Logits.picks`: a few columns a row that a row pass leaves out, and treats one by one."""

from paddle_tp.kernels.cuda import pick_kernels
from paddle_tp.kernels.cuda.device import Device
from paddle_tp.kernels.cuda.launch import Tile, blocks, launch, packed
from paddle_tp.kernels.cuda.tiles import RawChunk, Target
from paddle_tp.kernels.interface import Array

_TILE = Tile(16, 64)


def hide(
    device: Device, head: RawChunk, picks: Array, of_scores: Array | None = None
) -> tuple[Array, Array]:
    """Overwrite the picked logits with -inf. Returns two [C, K] arrays: their scores, or given the
    scores' gradient their own; and the logits that were there.
    """
    shape = tuple(picks.shape)
    out, raw = device.empty(shape, "float32"), device.empty(shape, "float32")
    columns = packed(device, picks, *shape, dtype="int64")
    arrays = (packed(device, array, *shape) for array in (of_scores, out, raw))
    launch(device, pick_kernels.hide, _programs(picks), _TILE, head, *shape, columns, *arrays)
    return out, raw


def fill(device: Device, target: Target, width: int, picks: Array, values: Array) -> None:
    shape = tuple(picks.shape)
    arrays = packed(device, picks, *shape, dtype="int64"), packed(device, values, *shape)
    launch(device, pick_kernels.fill, _programs(picks), _TILE, target, width, *shape, *arrays)


def _programs(picks: Array) -> int:
    return blocks(picks.shape[0], _TILE.rows) if picks.shape[1] else 0
