"""Fleet's loss layer for logits that exist already."""

from paddle import Tensor

from paddle_tp._checks import integer
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import entry_point, is_tensor
from paddle_tp.head.api import vocab_parallel_cross_entropy
from paddle_tp.nn.sharded import ShardedLayer, layer_group


class ParallelCrossEntropy(ShardedLayer):
    """Each token's cross entropy, from this rank's slice of the logits, with fleet's arguments.

    The slices are in rank order, and may differ in size. `input` is [..., V / P], `label` holds
    global ids as [...] or [..., 1], and the loss is [..., 1], the same on every rank. See
    `vocab_parallel_cross_entropy` for the cost. `ParallelLMHead` avoids the logits altogether.
    """

    def __init__(
        self, mp_group: Group | None = None, name: str | None = None, ignore_index: int = -100
    ) -> None:
        super().__init__()
        self.group = layer_group(mp_group)
        self.ignore_index = integer("ignore_index", ignore_index)

    @entry_point
    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        if is_tensor(input) and is_tensor(label) and label.ndim == input.ndim:
            label = label.squeeze(-1)
        return vocab_parallel_cross_entropy(
            input, label, reduction="none", ignore_index=self.ignore_index, group=self.group
        ).unsqueeze(-1)
