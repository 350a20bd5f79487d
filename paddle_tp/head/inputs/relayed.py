"""The checks of a loss call that a grid op or a `Runner` will pass on to the head.

They must raise before the ranks go separate ways, so they come ahead of the head's own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from paddle import Tensor

from paddle_tp.head.inputs.options import G, Options
from paddle_tp.head.inputs.targets import Targets
from paddle_tp.head.inputs.tokens import Tokens

_TENSORS = ("token_weight", "class_weight")


@dataclass(frozen=True)
class RelayedLoss(Generic[G]):
    options: Options[G]
    token_weight: Tensor | None
    class_weight: Tensor | None

    @classmethod
    def of(
        cls, own: type[G], keywords: Mapping[str, Any], settled: Sequence[str], by: str
    ) -> "RelayedLoss[G]":
        """`own` is the function's own group of options. `settled` keywords are set `by` another."""
        if given := [name for name in settled if name in keywords]:
            raise TypeError(f"{given[0]} cannot be given {by}.")
        scalars = {name: value for name, value in keywords.items() if name not in _TENSORS}
        return cls(Options.parse(own, scalars), *map(keywords.get, _TENSORS))

    def targets(self, labels: Tensor, token_weight: Tensor | None = None) -> Targets:
        weight = self.token_weight if token_weight is None else token_weight
        targets = Targets(labels, weight, self.class_weight)
        targets.check()
        return targets

    def check_vocabulary(self, targets: Targets, tokens: Tokens, entries: int) -> None:
        """`entries` is the whole head's, padding included."""
        vocab = self.options.sharding.vocab_size or entries
        if vocab > entries:
            raise ValueError(f"The head has {entries} entries, fewer than vocab_size={vocab}.")
        targets.check_vocabulary(tokens, vocab, self.options.counting.ignore_index)
