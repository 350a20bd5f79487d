"""Dropout whose masks fit the layout."""

from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._checks import flag, number
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import dtype_name, entry_point
from paddle_tp._paddle.tensors import cast, computable
from paddle_tp.comm.agreement import Agreement
from paddle_tp.comm.random_streams import draw_seed, layer_stream
from paddle_tp.nn.sharded import check_twin, copy_on_same_ranks, layer_group
from paddle_tp.ops.norm import never_empty


class Dropout(paddle.nn.Layer):
    """`nn.Dropout` with a random stream of its own, which fleet's `recompute` can replay.

    The stream is seeded from Paddle's generator on the group's first rank when the layer is built,
    so data-parallel replicas always differ. It lives in fleet's random state tracker, under a name
    that counts the Dropouts built so far, and goes into checkpoints. A deep copy of the layer draws
    from the same stream, and so gets other masks than the original.

    Args:
        p: the probability of dropping an entry.
        sharded: True where the ranks hold different parts of the input, and must draw different
            masks. With False they hold copies, and draw the same mask whatever their own seeds are.
        mp_group: the ranks in question. None means fleet's model-parallel group.
    """

    def __init__(self, p: float = 0.5, *, sharded: bool, mp_group: Group | None = None) -> None:
        super().__init__()
        self.group = layer_group(mp_group)
        with Agreement(self.group, "Dropout") as agreement:
            self.p = number("p", p, 0, 1)
            agreement.same(sharded=flag("sharded", sharded))
            agreement.tell(draw_seed())
        self._stream = layer_stream(agreement.told[0][0], self.group, sharded=sharded)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Dropout":
        return copy_on_same_ranks(self, memo)

    @classmethod
    def from_dense(cls, dense: paddle.nn.Dropout, **options: Any) -> "Dropout":
        check_twin(dense, paddle.nn.Dropout)
        if dense.axis is not None or dense.mode != "upscale_in_train":
            raise ValueError("Only dropout with axis=None and mode='upscale_in_train' is built.")
        return cls(dense.p, **options)

    @entry_point
    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        if not paddle.in_dynamic_mode():
            if self.group is not None:
                raise NotImplementedError(
                    "A static graph has one random stream, so dropout cannot both differ across "
                    "shards and agree across replicas. Train eagerly, or call eval()."
                )
            return self._drop(x)
        if not self._stream.is_tracked:
            raise RuntimeError(
                "Fleet's random state tracker was reset after this Dropout was built. Build the "
                "model after paddle_tp.init, and after seeding the tracker."
            )
        with self._stream.use():
            return self._drop(x)

    def _drop(self, x: Tensor) -> Tensor:
        rows, restore = never_empty(computable(x), self.group)
        return cast(restore(paddle.nn.functional.dropout(rows, self.p)), dtype_name(x))
