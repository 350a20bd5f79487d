"""The ways in which a layer's linears might be split, the likeliest first.

They come from shapes, and from the words in names. Verification finds out which is right, so a
wrong guess costs only time. All ranks make the same guesses in the same order.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from paddle import Tensor, nn
from paddle.nn import Layer

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import buffer_table, parameter_table
from paddle_tp.comm.placement import Placement, Ranges, packed_ranges
from paddle_tp.plan.heads import HeadCounts
from paddle_tp.plan.split import Role, SharedColumns, Split, dotted
from paddle_tp.plan.styles import PACKINGS, Attention

_QKV = re.compile(r"(^|[._])(w?[qkv]|w?qkv|w?kv|query|key|value|c_attn)([._]|$)", re.IGNORECASE)
_OUTPUT = re.compile(r"(^|[._])(w?o|out|output|dense|c_proj|down|w2|fc2|linear2)([._]|$)|^proj$")
_KEY_VALUE = re.compile(r"k(ey)?_?v|multi_query|query_groups")
_GROUP_SIZES = ("num_key_value_groups", "n_rep")
_HIDDEN = re.compile(r"^(hidden_size|hidden_dim|embed_dim|d_model|dim|n_embd)$")
# The modules whose attention layers pack their q/k/v weight by key-value group.
_PACKED_BY_GROUP = tuple(
    f"paddlenlp.transformers.{family}.modeling" for family in ("llama", "qwen2")
)


@dataclass(frozen=True)
class Linear:
    """A layer that computes x W + b, perhaps with LoRA's term. Its `forward` goes on doing so."""

    name: str
    inputs: int
    outputs: int
    by_inputs: Mapping[str, list[int]]  # the shapes of W, and A
    by_outputs: Mapping[str, list[int]]  # of W, B, and b
    bias: tuple[str, ...]
    parameters: frozenset[str]
    is_stock: bool  # or else its weight only looks like a linear's

    @property
    def size(self) -> int:
        return self.inputs * self.outputs

    @classmethod
    def of(cls, name: str, layer: Layer) -> "Linear | None":
        own = {dotted(name, key): x for key, x in itertools.islice(layer.named_parameters(), 8)}
        bases = [
            (dotted(name, path, "weight"), each)
            for path, each in (("", layer), *layer.named_children())
            if isinstance(each, nn.Linear) or (each is layer and not isinstance(each, nn.Embedding))
        ]
        bases = [(key, each) for key, each in bases if key in own and own[key].ndim == 2]
        if not bases:
            return None
        weight, base = max(bases, key=lambda pair: own[pair[0]].shape[0] * own[pair[0]].shape[1])
        inputs, outputs = own[weight].shape
        bias = [key for key in [weight[:-6] + "bias"] if key in own and own[key].shape == [outputs]]
        rest = [key for key in own if key not in (weight, *bias)]
        if rest:
            rank = own[rest[0]].shape[-1] if own[rest[0]].ndim else 0
            shapes = [[inputs, rank], *[[rank, rank]] * (len(rest) - 2), [rank, outputs]]
            if [own[key].shape for key in rest] != shapes or rank >= max(inputs, outputs):
                return None
        elif base is not layer:
            return None
        by_inputs, by_outputs = (
            {key: own[key].shape for key in keys}
            for keys in ([weight, *rest[:1]], [weight, *rest[-1:], *bias])
        )
        stock = isinstance(base, nn.Linear)
        return cls(name, inputs, outputs, by_inputs, by_outputs, tuple(bias), frozenset(own), stock)


class Guesser:
    """For one layer. `layers` are it and those of its sublayers that no other unit has."""

    def __init__(self, name: str, layers: Mapping[str, Layer], group: Group) -> None:
        self.name, self.layers, self.group = name, layers, group
        self.linears: dict[str, Linear] = {}
        self.others: dict[str, Layer] = {}
        taken: set[str] = set()
        for path, layer in layers.items():
            if path != name and path.rpartition(".")[0] in taken:
                taken.add(path)
            elif (linear := Linear.of(path, layer)) is not None:
                self.linears[path] = linear
                taken.add(path)
            else:
                self.others[path] = layer
        self.parameters = _tensors(layers, parameter_table)

    def _is_named(self, linear: Linear, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.search(linear.name[len(self.name) :].lstrip(".")))

    # Single linears.

    def linear(
        self,
        linear: Linear,
        by_outputs: bool,
        stored: Sequence[Ranges],
        used: Sequence[Ranges] | None = None,
        **role: Any,
    ) -> Split:
        """Rank r stores the features `stored[r]`, and computes with `used[r]`."""
        cuts = {
            key: Placement.of_ranges(shape, len(shape) - 1 if by_outputs else 0, self.group, stored)
            for key, shape in (linear.by_outputs if by_outputs else linear.by_inputs).items()
        }
        pool = SharedColumns(self.group, stored, used or stored)
        terms = frozenset(() if by_outputs else linear.bias)
        return Split(
            cuts=cuts,
            local=frozenset(() if role.get("whole") else cuts),
            roles={linear.name: Role(by_outputs, next(iter(cuts.values())), **role)},
            shared=dict.fromkeys(cuts, pool) if pool.shared else {},
            terms=terms,
            summed=linear.parameters - set(cuts) - terms,
            widths=frozenset([sum(b - a for a, b in (used or stored)[self.group.rank])]),
        )

    def each_by_itself(self) -> Split:
        """Step 2. Other large tensors are gathered for use."""
        split, large = Split(2, "each linear by itself"), self.gathered()
        for linear in self.linears.values():
            is_large = not linear.parameters.isdisjoint(large.cuts)
            if is_large and linear.is_stock and linear.outputs >= self.group.nranks:
                ranges = packed_ranges([linear.outputs], self.group.nranks)
                split |= self.linear(linear, True, ranges, whole=True)
        rest = {key: cut for key, cut in large.cuts.items() if key not in split.summed}
        return replace(split, cuts=rest | dict(split.cuts))

    def gathered(self) -> Split:
        """Step 3. A tensor that is small beside the others, such as a router's, stays whole."""
        matrices = {key: x for key, x in self.parameters.items() if x.ndim > 1}
        largest = max((_size(x) for x in matrices.values()), default=0)
        cuts = {
            key: Placement.even(x.shape, [(x.shape.index(max(x.shape)), self.group)])
            for key, x in matrices.items()
            if 16 * _size(x) >= largest and max(x.shape) >= self.group.nranks
        }
        return Split(3, "gathered for use", cuts)

    # Attention.

    def attention(self) -> list[Split]:
        """With an MLP whose linears follow those of the attention, as in a flat block."""
        linears, found = list(self.linears.values()), []
        counts = self._head_counts()
        if len(linears) < 2 or not (counts or any(self._is_named(x, _QKV) for x in linears)):
            return []
        for row in self._rows(linears)[:2]:
            position = linears.index(row)
            after = self.mlp(linears[position + 1 :])[:2] if position else []
            columns = linears[:position] if after else [x for x in linears if x is not row]
            for heads in self._likely_heads(row, counts):
                for own in _column_sets(columns):
                    for split in self.by_heads(own, row, heads, Attention()):
                        found += [split | mlp for mlp in after] or [split]
        return found

    def _head_counts(self) -> dict[str, int]:
        numbers = {key: value for (_, key), value in self._numbers().items()}
        return {key: n for key, n in numbers.items() if "head" in key and n > 0}

    def _likely_heads(self, row: Linear, counts: Mapping[str, int]) -> list[int]:
        sizes = [row.inputs // n for key, n in counts.items() if _is_size(key)]
        named = [n for key, n in counts.items() if not (_is_size(key) or _KEY_VALUE.search(key))]
        config = getattr(vars(self.layers[self.name]).get("config"), "num_attention_heads", 0)
        likely = [*named, *sizes, config if isinstance(config, int) else 0]
        fitting = [n for n in dict.fromkeys(likely) if n > 1 and row.inputs % n == 0]
        return fitting[:2] or [self.group.nranks] * (row.inputs % self.group.nranks == 0)

    def by_heads(
        self, columns: Sequence[Linear], row: Linear, heads: int, style: Attention
    ) -> Iterator[Split]:
        size = row.inputs // heads
        counts = HeadCounts(heads, self._key_values(columns, heads, size), size)
        shares = counts.shares(self.group.nranks)
        packed = (heads + 2 * counts.key_values) * size
        columns = [x for x in columns if x.outputs % counts.key_values == 0]
        if min(share.counts[0] for share in shares) == 0 or not columns:
            return
        if len(columns) == 1 and columns[0].outputs != packed:
            return
        own, names = shares[self.group.rank], tuple(x.name for x in columns)
        doubles = {2 * row.inputs, *[2 * counts.key_values * size] * (len(columns) == 2)}

        def features(column: Linear, packing: str) -> list[list[Ranges]]:
            """Those that each rank stores, and those that it uses."""
            if column.outputs == packed and (len(columns) == 1 or counts.key_values < heads / 2):
                # Fleet's clipping can skip a replica, but no part of one, so this weight has none.
                stored = [counts.packed_features(each, packing, each.first) for each in shares]
                return [stored, [counts.packed_features(each, packing) for each in shares]]
            is_key = column.outputs % heads or column.outputs < row.inputs
            is_key = is_key or (len(columns) == 2 and column is columns[1])
            is_key = is_key and not self._is_gate(column, heads)
            parts = 2 if packing == "parts" and column.outputs in doubles else 1
            parts = 1 if not is_key and column.outputs == row.inputs else parts
            width = column.outputs // parts
            each = width // (counts.key_values if is_key else heads)
            spans = [share.key_values if is_key else share.queries for share in shares]
            return [
                [
                    [(i * width + a * each, i * width + b * each) for i in range(parts)]
                    for a, b in spans
                ]
            ]

        tried = []
        for packing in [style.packing] if style.packing else self._packings(len(columns)):
            if (ranges := [features(column, packing) for column in columns]) in tried:
                continue
            tried.append(ranges)
            split = Split(1, "by heads", heads=(heads, own.queries[0], own.queries[1]))
            for column, pair in zip(columns, ranges, strict=True):
                split |= self.linear(column, True, *pair, siblings=names)
            split |= self.linear(row, False, [counts.query_features(each) for each in shares])
            entries = {counts.key_values * size: counts.key_features(own)}
            entries |= {counts.key_values: [own.key_values], heads: [own.queries]}
            entries |= {row.inputs: counts.query_features(own)}
            used = (sum(b - a for a, b in pair[-1][self.group.rank]) for pair in ranges)
            widths = dict(zip((x.outputs for x in columns), used, strict=True))
            widths[row.inputs] = own.counts[0] * size
            resized = self._resized(counts, own.counts)
            unsure = {size, size // 2, columns[0].inputs}
            yield from self._variants(split, entries, unsure, resized, widths, style.widths)

    def _is_gate(self, column: Linear, heads: int) -> bool:
        """It makes one number for each head."""
        return column.outputs == heads and not self._is_named(column, _QKV)

    def _packings(self, columns: int) -> Sequence[str]:
        return PACKINGS[::-1] if self.knows_its_packing() or columns > 1 else PACKINGS

    def knows_its_packing(self) -> bool:
        return type(self.layers[self.name]).forward.__module__ in _PACKED_BY_GROUP

    def _key_values(self, columns: Sequence[Linear], heads: int, size: int) -> int:
        widths = [x.outputs for x in columns if not self._is_gate(x, heads)] or [0]
        named = [n for key, n in self._head_counts().items() if _KEY_VALUE.search(key)]
        if len(widths) == 1:
            likely = [(widths[0] - heads * size) / (2 * size)]
        elif len(widths) == 2:  # q, and [k | v]
            likely = [*named, widths[1] / (2 * size)] if widths[1] <= 2 * heads * size else []
        else:
            likely = [min(widths) / size, *named]
        return int(next((n for n in likely if n >= 1 and n == int(n) and heads % n == 0), heads))

    def _resized(self, dense: HeadCounts, own: tuple[int, int]) -> dict[tuple[str, str], int]:
        """The attributes that count heads, with this rank's values."""
        found: dict[tuple[str, str], int] = {}
        for (layer, key), value in self._numbers().items():
            if key in _GROUP_SIZES:
                found |= {(layer, key): own[0] // own[1]} if value == dense.per_group else {}
            elif _KEY_VALUE.search(key) and value == dense.key_values and not _is_size(key):
                found[layer, key] = own[1]
            elif "head" in key and not _is_size(key) and value in (dense.queries, dense.key_values):
                found[layer, key] = own[0] if value == dense.queries else own[1]
        return found

    # MLPs.

    def mlp(self, linears: Sequence[Linear]) -> list[Split]:
        found: list[Split] = []
        for row in self._rows(linears)[:2]:
            columns = [x for x in linears if x is not row and x.outputs % row.inputs == 0]
            found += self.by_features(columns, row)
        return found

    def _rows(self, linears: Sequence[Linear]) -> list[Linear]:
        """Those that may take the split features, the likeliest first."""
        rows = [x for x in linears[:0:-1] if not self._is_named(x, _QKV)]
        rows += [x for x in linears[:1] if self._is_named(x, _OUTPUT) and x.inputs > x.outputs]
        named = [x for x in rows[::-1] if self._is_named(x, _OUTPUT)]
        hidden = {x.inputs for x in linears[:2]}
        return [x for x in named if x.outputs in hidden] or [
            x for x in rows if x.outputs == linears[0].inputs or x in named
        ]

    def by_features(self, columns: Sequence[Linear], row: Linear) -> Iterator[Split]:
        ranks, inner = self.group.nranks, row.inputs
        if not columns or inner < ranks:
            return
        names, even = tuple(x.name for x in columns), packed_ranges([inner], ranks)
        for interleaved in (False, True)[: 1 + any(x.outputs > inner for x in columns)]:
            split = Split(1, "by inner features") | self.linear(row, False, even)
            for column in columns:
                ranges = self._packed(column.outputs, inner, interleaved)
                split |= self.linear(column, True, ranges, siblings=names)
            yield from self._by_entries(split, inner, columns[0].inputs)

    def _packed(self, width: int, inner: int, interleaved: bool) -> list[Ranges]:
        """For [gate | up], or for the two taking turns."""
        parts, block = ([width], width // inner) if interleaved else ([inner] * (width // inner), 1)
        return packed_ranges(parts, self.group.nranks, block)

    def _by_entries(self, split: Split, inner: int, hidden: int) -> Iterator[Split]:
        own = packed_ranges([inner], self.group.nranks)[self.group.rank]
        width = own[0][1] - own[0][0]
        widths = {inner: width, 2 * inner: 2 * width}
        return self._variants(split, {inner: own}, {hidden}, {}, widths)

    def stacked_experts(self) -> list[Split]:
        """Bare parameters of [experts, inputs, outputs], or of [experts, outputs, inputs]."""
        own = _tensors({self.name: self.layers[self.name]}, parameter_table)
        stacks = {key: x.shape for key, x in own.items() if x.ndim == 3 and min(x.shape[1:]) > 1}
        if len(stacks) < 2 or len({shape[0] for shape in stacks.values()}) > 1:
            return []
        down = next((key for key in stacks if _OUTPUT.search(key[len(self.name) :])), [*stacks][-1])
        ups = {key: shape for key, shape in stacks.items() if key != down}
        found: list[Split] = []
        for first, second, interleaved in itertools.product((1, 2), (2, 1), (False, True)):
            inner, hidden = stacks[down][first], stacks[down][3 - first]
            if inner < self.group.nranks or any(
                shape[3 - second] != hidden
                or shape[second] % inner
                or (interleaved and shape[second] == inner)
                for shape in ups.values()
            ):
                continue
            even = packed_ranges([inner], self.group.nranks)
            cuts = {down: Placement.of_ranges(stacks[down], first, self.group, even)}
            for key, shape in ups.items():
                ranges = self._packed(shape[second], inner, interleaved)
                cuts[key] = Placement.of_ranges(shape, second, self.group, ranges)
            terms = set()
            for key, x in own.items():  # each expert's biases
                if key in stacks or x.ndim < 2 or x.shape[0] != stacks[down][0] or "rout" in key:
                    continue
                is_down = x.shape[-1] == hidden and (
                    hidden % inner or _OUTPUT.search(key[len(self.name) :])
                )
                if is_down and re.search("b", key[len(self.name) :]):
                    terms.add(key)
                elif (
                    x.shape[-1] in (shape[second] for shape in ups.values())
                    and "b" in key[len(self.name) :]
                ):
                    ranges = self._packed(x.shape[-1], inner, interleaved)
                    cuts[key] = Placement.of_ranges(x.shape, x.ndim - 1, self.group, ranges)
            widths = frozenset(cut.shape[cut.cuts[0].axis] for cut in cuts.values())
            split = Split(1, "", cuts, frozenset(cuts), terms=frozenset(terms), widths=widths)
            found += self._by_entries(split, inner, hidden)
        return found

    # What else may hold one entry for each head or feature, or their number.

    def _variants(
        self,
        split: Split,
        entries: Mapping[int, Ranges],
        unsure: set[int],
        counts: Mapping[tuple[str, str], int],
        widths: Mapping[int, int],
        named: Sequence[str] = (),
    ) -> Iterator[Split]:
        """`entries` and `widths` give this rank's part of an axis, or a number, of each size."""
        tensors = _tensors(self.others, parameter_table) | _tensors(self.others, buffer_table)
        picks, sure = {}, []
        for key, x in tensors.items():
            axes = [i for i, n in enumerate(x.shape) if n in entries and n > 1]
            if axes and key not in split.cuts and key not in split.terms and x.is_floating_point():
                picks[key] = axes[-1], entries[x.shape[axes[-1]]]
                sure += [key] * (x.shape[axes[-1]] not in unsure)
        sizes = {
            slot: widths[value]
            for slot, value in self._numbers().items()
            if value in widths and slot not in counts and not _is_head_size(slot[1])
        }
        asked = [slot for slot in sizes if slot[0] == self.name and slot[1] in named]
        inner = [slot for slot in sizes if slot in asked or not _HIDDEN.match(slot[1])]
        numbers = {**sizes, **counts}
        resizings = _distinct([*counts, *asked], [*counts, *inner], [*counts, *sizes], asked)
        for slots, keys in itertools.product(resizings, _distinct([], sure, [*picks])):
            attributes = {slot: numbers[slot] for slot in slots}
            hunches = frozenset([*keys, *slots]).difference(counts, asked)
            chosen = {key: picks[key] for key in keys}
            yield replace(split, picks=chosen, attributes=attributes, hunches=hunches)

    def _numbers(self) -> dict[tuple[str, str], int]:
        return {
            (name, key): value
            for name, layer in self.others.items()
            for key, value in vars(layer).items()
            if type(value) is int
        }

    def with_inner_sums(self, split: Split) -> Split:
        """Small parameters such as a norm of each head, taken to meet only split values."""
        hidden = {role.placement.dense_shape[0] for role in split.roles.values() if role.by_outputs}
        small = {
            key
            for key, x in _tensors(self.others, parameter_table).items()
            if x.ndim <= 1 and _size(x) not in hidden and key not in split.picks
        }
        return replace(split, summed=split.summed | small)


def _column_sets(linears: Sequence[Linear]) -> list[list[Linear]]:
    """Latent attention makes its heads from narrow linears, which stay whole."""
    feeding = [
        x
        for x, after in itertools.pairwise(linears)
        if after.inputs <= x.outputs and (after.inputs != x.inputs or re.search("_a(_|$)", x.name))
    ]
    latent = [x for x in linears if x not in feeding]
    return [latent, list(linears)] if feeding else [latent]


def _tensors(layers: Mapping[str, Layer], table: Any) -> dict[str, Tensor]:
    return {
        dotted(name, key): x
        for name, layer in layers.items()
        for key, x in table(layer).items()
        if x is not None
    }


def _size(x: Tensor) -> int:
    return int(x.size)


def _is_size(name: str) -> bool:
    return bool(re.search("dim|size", name))


def _is_head_size(name: str) -> bool:
    return "head" in name and not name.startswith("all_")


def _distinct(*choices: list[Any]) -> list[list[Any]]:
    return list({frozenset(choice): choice for choice in choices}.values())
