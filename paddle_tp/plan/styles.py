"""What a plan can say about a layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from paddle_tp import _checks

PACKINGS = ("parts", "groups")
MLP_INPUTS = ("gate_proj", "up_proj", "gate_up_proj", "gate_up_fused_proj")


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Split an attention layer by heads. Its `forward` stays as it is, and sees this rank's heads.

    Each rank gets whole key-value groups, the first ranks taking the remainder. With more ranks
    than key-value heads, each such head gets a run of ranks, which divide its query heads.

    The layer's `num_heads`, `num_key_value_heads` and `num_key_value_groups` become this rank's,
    as do `num_attention_heads`, `n_heads`, `n_head`, `num_kv_heads`, `n_kv_heads` and `n_rep`.
    The cost is one all-reduce forward and one backward, or under sequence parallelism an
    all-gather and a reduce-scatter each way.

    Args:
        q: the name of the linear that makes the queries.
        k: that of the keys.
        v: that of the values.
        qkv: that of a linear that makes all three. It is used if the layer has it.
        output: that of the linear that takes the heads' results.
        packing: how `qkv` is packed: "parts" is [Q | K | V], and "groups" is one [Q | K | V] for
            each key-value head. None tries both.
        head_dim: the size of a head. None reads the layer's `head_dim`, or its number of heads.
        widths: names of further attributes that count the query heads' features, such as the
            size at which `forward` splits `qkv`. They shrink to this rank's share.
    """

    q: str = "q_proj"
    k: str = "k_proj"
    v: str = "v_proj"
    qkv: str = "qkv_proj"
    output: str = "o_proj"
    packing: Literal["parts", "groups"] | None = None
    head_dim: int | None = None
    widths: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_names("Attention's layers", [self.q, self.k, self.v, self.qkv, self.output])
        _check_names("widths", self.widths)
        if self.packing is not None:
            _checks.choice("packing", self.packing, PACKINGS)
        if self.head_dim is not None:
            _checks.integer("head_dim", self.head_dim, minimum=1)


@dataclass(frozen=True, kw_only=True)
class MLP:
    """Split a feed-forward layer by its inner features, at the cost of `Attention`.

    Between its linears, each inner feature must be computed without the others.

    Args:
        inputs: the names of the linears that make the inner features. One that is a multiple as
            wide as `output` takes is packed, like [gate | up], and each part is split by itself.
            None takes those of `gate_proj`, `up_proj`, `gate_up_proj` and `gate_up_fused_proj`
            that the layer has.
        output: the name of the linear that takes the inner features.
    """

    inputs: Sequence[str] | None = None
    output: str = "down_proj"

    def __post_init__(self) -> None:
        _check_names("output", [self.output])
        if self.inputs is not None:
            _check_names("inputs", self.inputs)


@dataclass(frozen=True)
class Vocabulary:
    """Split an `nn.Embedding` or a language-model head by vocabulary, with all that is tied to it.

    An embedding costs one all-reduce forward. A head is fused with its loss, and gathers its
    logits only where something else needs them.
    """


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Split one `nn.Linear` by outputs. The arguments are those of `nn.ColumnParallelLinear`."""

    gather_output: bool = True
    block_size: int = 1
    parts: int | Sequence[int] = 1

    def __post_init__(self) -> None:
        _checks.flag("gather_output", self.gather_output)


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Split one `nn.Linear` by inputs. The arguments are those of `nn.RowParallelLinear`."""

    input_is_parallel: bool = False
    block_size: int = 1

    def __post_init__(self) -> None:
        _checks.flag("input_is_parallel", self.input_is_parallel)


Style: TypeAlias = Attention | MLP | Vocabulary | Columns | Rows


def _check_names(what: str, names: Sequence[str]) -> None:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a list of attribute names, got {names!r}.")
