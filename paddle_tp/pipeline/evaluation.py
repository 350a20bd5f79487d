"""The result of evaluating a pipeline."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Evaluation:
    """Sums over the tokens that count, on all data ranks. Add the results of several batches."""

    loss_sum: float = 0.0  # each token's negative log-probability, times its mask
    weight: float = 0.0  # the summed mask
    tokens: int = 0
    right_tokens: int = 0
    samples: int = 0  # that have a token that counts
    right_samples: int = 0

    def __add__(self, other: "Evaluation") -> "Evaluation":
        return Evaluation(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def loss(self) -> float:
        return self.loss_sum / self.weight if self.weight else 0.0

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 709 else math.exp(self.loss)

    @property
    def token_accuracy(self) -> float:
        return self.right_tokens / max(self.tokens, 1)

    @property
    def sample_accuracy(self) -> float:
        """The share of samples in which every token that counts is right."""
        return self.right_samples / max(self.samples, 1)
