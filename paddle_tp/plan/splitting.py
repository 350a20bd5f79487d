"""Gives each matched layer its style. Nothing here talks to another rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from paddle.nn import Layer

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import parameter_table
from paddle_tp.comm.placement import Ranges
from paddle_tp.nn.linear import split_features
from paddle_tp.plan.changes import Changes
from paddle_tp.plan.gradients import GradientSums
from paddle_tp.plan.heads import HeadCounts, HeadShare
from paddle_tp.plan.linears import SingleLinear
from paddle_tp.plan.matching import MLP_INPUTS, Match, describe, every_path, is_inside
from paddle_tp.plan.pairs import Pair
from paddle_tp.plan.projections import ModelLinear, SharedColumns, sublayer
from paddle_tp.plan.randomness import OwnStream
from paddle_tp.plan.regions import Region, find_blocks, install_regions
from paddle_tp.plan.scope import in_scope
from paddle_tp.plan.styles import MLP, Attention, Columns, Rows, Vocabulary
from paddle_tp.plan.vocabulary import SplitVocabulary, vocabulary_axis

_QUERY_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_KEY_VALUE_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads")
_GROUP_SIZES = ("num_key_value_groups", "n_rep")
# The modules whose attention layers pack their q/k/v weight by key-value group.
_PACKED_BY_GROUP = tuple(
    f"paddlenlp.transformers.{family}.modeling" for family in ("llama", "qwen2")
)


def packing_of(match: Match) -> str | None:
    """That of an attention layer: "" if it is not packed, and None if it is not known."""
    if not isinstance(match.style, Attention) or sublayer(match.layer, match.style.qkv) is None:
        return ""
    known = type(match.layer).forward.__module__ in _PACKED_BY_GROUP
    return match.style.packing or ("groups" if known else None)


@dataclass(frozen=True)
class Splitter:
    """One attempt at splitting a model."""

    group: Group
    stream: OwnStream
    changes: Changes
    sums: GradientSums
    packing: str  # for the layers whose own is not known

    def split(self, model: Layer, matches: Sequence[Match], sequence_parallel: bool) -> None:
        layers = dict(model.named_sublayers(include_self=True))
        blocks = find_blocks(layers, matches) if sequence_parallel else {}
        names = [name for listed in blocks.values() for name in listed]
        self.changes.on_revert(self.sums.remove)
        self._vocabularies([match for match in matches if isinstance(match.style, Vocabulary)])
        inner = [match for match in matches if not isinstance(match.style, Vocabulary)]
        for match in inner:
            sliced = sequence_parallel and any(is_inside(match.name, n) for n in names or [""])
            if isinstance(match.style, Columns | Rows):
                self._single(match, match.style, sliced)
                continue
            pair = Pair(match, self.group, self.sums, self.stream, sliced)
            if isinstance(match.style, Attention):
                self._attention(match, match.style, pair)
            elif isinstance(match.style, MLP):
                self._mlp(match, match.style, pair)
            self.changes.wrap(match.layer, pair)
        covered = [*names, *(match.name for match in inner)]
        for name in covered:
            self.sums.cover(layers[name])
        self._refuse_sharing(model, matches, covered)
        if sequence_parallel:
            make = partial(Region, group=self.group, sums=self.sums, stream=self.stream)
            install_regions(layers, matches, blocks, make, self.changes)
        self.changes.wrap(model, in_scope)

    def _vocabularies(self, matches: Sequence[Match]) -> None:
        axes: dict[int, int] = {}
        tables = [
            SplitVocabulary(match, self.group, vocabulary_axis(match, self.group.nranks, axes))
            for match in matches
        ]
        for table in tables:
            table.install(self.changes)

    def _attention(self, match: Match, style: Attention, pair: Pair) -> None:
        packing = self.packing if (known := packing_of(match)) is None else known
        output = ModelLinear.find(match, style.output)
        names = [style.qkv] if packing else [style.q, style.k, style.v]
        linears = [ModelLinear.find(match, name) for name in names]
        heads = _count_heads(match, style, [linear.outputs for linear in linears], output.inputs)
        shares = heads.shares(self.group.nranks)
        if min(share.counts[0] for share in shares) == 0:
            raise match.refusal(
                f"its {heads.queries} heads, with {heads.key_values} key-value heads, leave one "
                f"of {self.group.nranks} ranks without any."
            )
        queries = [heads.query_features(share) for share in shares]
        if packing:
            # Fleet's clipping can skip a replica, but no part of one, so a packed weight has none.
            stored = [heads.packed_features(share, packing, share.first) for share in shares]
            used = [heads.packed_features(share, packing) for share in shares]
            self._columns(match, pair, linears[0], stored, used)
        else:
            keys = [heads.key_features(share) for share in shares]
            for linear, ranges in zip(linears, (queries, keys, keys), strict=True):
                self._columns(match, pair, linear, ranges, ranges)
        self._rows(match, pair, output, queries)
        self._resize(match, style, heads, shares[self.group.rank])

    def _resize(self, match: Match, style: Attention, heads: HeadCounts, own: HeadShare) -> None:
        queries, key_values = own.counts
        for names, dense, local in (
            (_QUERY_COUNTS, heads.queries, queries),
            (_KEY_VALUE_COUNTS, heads.key_values, key_values),
            (_GROUP_SIZES, heads.per_group, queries // key_values),
            (style.widths, heads.queries * heads.size, queries * heads.size),
        ):
            for name in names:
                value = getattr(match.layer, name, None)
                if value is None and names is not style.widths:
                    continue
                if value != dense:
                    raise match.refusal(f"its {name} is {value}, but its weights imply {dense}.")
                if isinstance(getattr(type(match.layer), name, None), property):
                    raise match.refusal(f"its {name} is a property, which cannot be changed.")
                self.changes.set(match.layer, name, local)

    def _mlp(self, match: Match, style: MLP, pair: Pair) -> None:
        output = ModelLinear.find(match, style.output)
        present = [name for name in MLP_INPUTS if sublayer(match.layer, name) is not None]
        for name in style.inputs or present or ["up_proj"]:
            linear = ModelLinear.find(match, name)
            if linear.outputs % output.inputs:
                raise match.refusal(
                    f"{name} makes {linear.outputs} features, and {style.output} takes "
                    f"{output.inputs}."
                )
            ranges = self._features(match, linear.outputs, 1, linear.outputs // output.inputs)
            self._columns(match, pair, linear, ranges, ranges)
        self._rows(match, pair, output, self._features(match, output.inputs, 1, 1))

    def _single(self, match: Match, style: Columns | Rows, sliced: bool) -> None:
        linear = ModelLinear.find(match, "")
        if isinstance(style, Columns):
            ranges = self._features(match, linear.outputs, style.block_size, style.parts)
            whole = style.gather_output
        else:
            ranges = self._features(match, linear.inputs, style.block_size, 1)
            whole = not style.input_is_parallel
            self.sums.exempt += [slot.value for slot in linear.bias]
        by_outputs = isinstance(style, Columns)
        placement = linear.split(match, by_outputs, ranges, self.group, self.changes)
        single = SingleLinear(match.name, linear, placement, self.group, whole=whole, sliced=sliced)
        self.changes.wrap(match.layer, single.columns if by_outputs else single.rows)

    def _features(
        self, match: Match, size: int, block_size: int, parts: int | Sequence[int]
    ) -> list[Ranges]:
        try:
            return split_features("features", size, self.group.nranks, block_size, parts)
        except (TypeError, ValueError) as error:
            raise match.refusal(str(error)) from None

    def _columns(
        self,
        match: Match,
        pair: Pair,
        linear: ModelLinear,
        stored: list[Ranges],
        used: list[Ranges],
    ) -> None:
        linear.split(match, True, stored, self.group, self.changes)
        pair.add_columns(linear, SharedColumns(self.group, stored, used), self.changes)

    def _rows(self, match: Match, pair: Pair, linear: ModelLinear, ranges: list[Ranges]) -> None:
        linear.split(match, False, ranges, self.group, self.changes)
        pair.add_rows(linear, self.changes)

    def _refuse_sharing(self, model: Layer, matches: Sequence[Match], covered: list[str]) -> None:
        """A shard, or a parameter whose gradient is summed, must not also serve as a whole one."""
        styled = {id(layer) for m in matches for layer in m.layer.sublayers(include_self=True)}
        for name, layer in every_path(model):
            for key, x in parameter_table(layer).items():
                if x is None:
                    continue
                outside = not any(is_inside(name, outer) for outer in covered)
                if id(layer) not in styled if x.is_distributed else outside and self.sums.covers(x):
                    raise ValueError(
                        f"parallelize cannot split the model: {describe(name, layer)} shares its "
                        f"{key} with a split layer or block, but lies outside of it."
                    )


def _count_heads(match: Match, style: Attention, widths: Sequence[int], inner: int) -> HeadCounts:
    """From the widths of q, k and v, or of their packed linear, and of the heads' results."""
    size = style.head_dim or getattr(match.layer, "head_dim", None)
    counts = [getattr(match.layer, name) for name in _QUERY_COUNTS if hasattr(match.layer, name)]
    if size is None and not counts:
        raise match.refusal("it has no head_dim. Give the plan Attention(head_dim=...).")
    size = size or max(inner // counts[0], 1)
    heads = HeadCounts(inner // size, (sum(widths) - inner) // (2 * size), size)
    expected = [count * size for count in (heads.queries, heads.key_values, heads.key_values)]
    fits = inner == expected[0] and list(widths) in (expected, [sum(expected)])
    if not fits or heads.key_values < 1 or heads.queries % heads.key_values:
        raise match.refusal(
            f"linears that make {list(widths)} features, and one that takes {inner}, do not form "
            f"groups of heads of size {size}."
        )
    return heads
