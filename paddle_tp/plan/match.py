"""Divides a model into units and blocks, by a plan or by itself. No rank talks to another here."""

import functools
import operator
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from types import CellType, FunctionType
from typing import Any

from paddle import nn
from paddle.nn import Layer

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import (
    BUFFER_TABLE,
    PARAMETER_TABLE,
    embedding_extras,
    parameter_table,
)
from paddle_tp._paddle.modes import is_eager_parameter
from paddle_tp._tree import reachable
from paddle_tp.nn.linear import split_features
from paddle_tp.plan.guesses import Guesser, Linear
from paddle_tp.plan.sequence import Blocks
from paddle_tp.plan.shard import Unit
from paddle_tp.plan.split import Split, describe, dotted, is_inside, pattern_of
from paddle_tp.plan.styles import MLP, MLP_INPUTS, Attention, Columns, Rows, Style, Vocabulary
from paddle_tp.plan.vocabulary import VocabularyUnit

_LISTS = (nn.LayerList, nn.Sequential)
_HOLDERS = (tuple, list, dict, set, FunctionType, CellType, functools.partial)
_TOKEN_TABLES = re.compile(r"embed_tokens|wte|word_emb|tok(en)?_emb|shared$")
_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_KEY_VALUE_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads")


@dataclass
class Candidate:
    """A layer that may become a unit, with its guesses for step 1."""

    name: str
    guesses: list[Split]
    attends: bool = False
    experts: bool = False
    parts: list["Candidate"] = field(default_factory=list)  # the units inside it


class Matcher:
    def __init__(self, model: Layer) -> None:
        self.model = model
        self.layers: dict[str, Layer] = dict(model.named_sublayers(include_self=True))
        self.children: dict[str, list[str]] = {name: [] for name in self.layers}
        self.notes: list[str] = []  # for the report
        for name in filter(None, self.layers):
            self.children[name.rpartition(".")[0]].append(name)

    def refusal(self, name: str, reason: str) -> ValueError:
        return ValueError(f"parallelize cannot split {describe(name, self.layers[name])}: {reason}")

    def subtree(self, name: str, without: Iterable[str] = ()) -> dict[str, Layer]:
        found, stack, left_out = {}, [name], set(without)
        while stack:
            name = stack.pop()
            found[name] = self.layers[name]
            stack += [child for child in self.children[name][::-1] if child not in left_out]
        return found

    def size(self, names: Iterable[str]) -> int:
        tables = (parameter_table(self.layers[name]).items() for name in names)
        return sum(int(x.size) for table in tables for _, x in table if x is not None)

    def _weight(self, name: str) -> Any:
        weight = parameter_table(self.layers[name]).get("weight")
        return weight if weight is not None and weight.ndim == 2 else None

    def _in_list(self, name: str) -> bool:
        parts = name.split(".")
        return any(
            isinstance(self.layers[dotted(*parts[:n])], nn.LayerList) for n in range(len(parts))
        )

    # Styles.

    def styles(self, plan: Any, guess: bool) -> dict[str, Style]:
        """By the plan, or else by the usual names. With `guess`, only those of the vocabulary."""
        if plan is not None:
            styles = self._planned(plan)
        else:
            styles = dict.fromkeys(self._vocabulary(), Vocabulary()) if guess else self._usual()
        # What shares its weight with a split embedding or head is split with it.
        tables = {
            id(self._weight(n)) for n, style in styles.items() if isinstance(style, Vocabulary)
        }
        for name in self.layers:
            if self._weight(name) is not None and id(self._weight(name)) in tables:
                styles.setdefault(name, Vocabulary())
        return {name: styles[name] for name in self.layers if name in styles}

    def _vocabulary(self) -> list[str]:
        """The embeddings of tokens, and the layers outside the blocks that score as many."""
        outside = [n for n in self.layers if self._weight(n) is not None and not self._in_list(n)]
        tables = {
            name: self._weight(name).shape[0]
            for name in outside
            if isinstance(self.layers[name], nn.Embedding) and not re.search("pos|wpe|type", name)
        }
        stated = {getattr(vars(x).get("config"), "vocab_size", None) for x in self.layers.values()}
        sizes = {n for name, n in tables.items() if n in stated or _TOKEN_TABLES.search(name)}
        sizes = sizes or {max(tables.values(), default=0)}
        heads = [
            name
            for name in outside
            if not isinstance(self.layers[name], nn.Embedding)
            and not self.children[name]
            and (name.endswith("lm_head") or self._weight(name).shape[self._axis(name)] in sizes)
        ]
        return [name for name, n in tables.items() if n in sizes] + heads

    def _axis(self, name: str) -> int:
        """On which the layer's weight would have the vocabulary."""
        layer, (rows, columns) = self.layers[name], self._weight(name).shape
        if isinstance(layer, nn.Embedding) or type(layer).forward is nn.Linear.forward:
            return int(not isinstance(layer, nn.Embedding))
        if isinstance(transposed := getattr(layer, "transpose_y", None), bool):
            return int(not transposed)
        tables = [x for x in self.layers.values() if isinstance(x, nn.Embedding)]
        if any(parameter_table(x)["weight"] is self._weight(name) for x in tables):
            return 0
        sizes = {parameter_table(x)["weight"].shape[0] for x in tables}
        return int(columns in sizes if (rows in sizes) != (columns in sizes) else columns >= rows)

    def _usual(self) -> dict[str, Style]:
        styles: dict[str, Style] = {}
        for name, layer in self.layers.items():
            children = [child for child, _ in layer.named_children()]
            if name.rpartition(".")[2] in ("embed_tokens", "lm_head"):
                styles |= {} if self._weight(name) is None else {name: Vocabulary()}
            elif "q_proj" in children or "qkv_proj" in children:
                styles[name] = Attention()
            # A bottleneck adapter has the same names, with `down_proj` first.
            elif [child for child in children if child in (*MLP_INPUTS, "down_proj")] not in (
                [],
                ["down_proj", "up_proj"],
            ):
                styles[name] = MLP()
        if not styles:
            raise ValueError(
                f"parallelize found none of the usual names in this {type(self.model).__name__}, "
                f"such as embed_tokens, q_proj, up_proj or lm_head. Pass a plan. {self._some()}"
            )
        return styles

    def _planned(self, plan: Any) -> dict[str, Style]:
        if not isinstance(plan, Mapping):
            raise TypeError(
                f"plan must be a dict from patterns to styles, got {type(plan).__name__}."
            )
        if not plan:
            raise ValueError("plan is empty, and so matches nothing. Pass None to need no plan.")
        styles: dict[str, Style] = {}
        for pattern, style in plan.items():
            if not isinstance(pattern, str) or not isinstance(style, Style):
                raise TypeError(
                    "plan must map patterns of layer names to styles, such as "
                    f'{{"layers.*.mlp": paddle_tp.plan.MLP()}}, but maps {pattern!r} to {style!r}.'
                )
            if not (names := [name for name in self.layers if _matches(name, pattern)]):
                raise ValueError(f"The plan's pattern {pattern!r} matches no layer. {self._some()}")
            for name in names:
                if styles.setdefault(name, style) != style:
                    raise self.refusal(name, "the plan gives it two styles.")
        return styles

    def _some(self) -> str:
        kinds = dict.fromkeys(pattern_of(name) for name in self.layers if name)
        return f"The model's layers include {', '.join(list(kinds)[:20]) or 'none'}."

    # Units.

    def units(
        self, styles: Mapping[str, Style], group: Group, guess: bool, verify: bool
    ) -> list[Unit]:
        """In the model's order. With `guess`, each can step down to one that is always right."""
        self.group = group
        self.held = self._held_aside() if guess else set()
        self.tables = [name for name, style in styles.items() if isinstance(style, Vocabulary)]
        units: list[Unit] = [self._table(name, planned=not guess) for name in self.tables]
        units = [unit for unit in units if unit is not None]
        if guess:
            candidates = self._worthwhile(self._guessed(""))
        else:
            candidates = self._styled(
                {n: s for n, s in styles.items() if n not in self.tables}, verify
            )
        owners = Counter(
            key
            for each in candidates
            for key in {id(x) for x in self._guesser(each).parameters.values()}
        )
        owners.update(self.held)
        owners.update(id(x) for unit in units for x in unit.parameters().values())
        for each in candidates:
            guesser = self._guesser(each)
            splits = self._wired(each, guesser, verify)
            if guess:
                splits += [guesser.each_by_itself(), guesser.gathered()]
            splits = [split for split in splits if _keeps_ties(split, guesser.parameters)]
            reason = "" if each.guesses else "its linears form neither attention nor an MLP"
            if any(owners[id(x)] > 1 for x in guesser.parameters.values()):
                tied = {key for key, x in guesser.parameters.items() if owners[id(x)] > 1}
                splits = [split for split in splits if tied.isdisjoint(split.cuts)]
                reason = reason if splits and splits[0].step == 1 else "it shares a weight"
            if not (splits or guess):
                raise self.refusal(each.name, "it shares a weight with another split layer.")
            splits = [s for s in splits if s.cuts and (s.step != 2 or s.roles)] + [Split()] * guess
            surrounds = bool(each.parts) or self._is_block(each.name)
            units.append(Unit(each.name, guesser.layers, splits, surrounds))
            units[-1].reason = reason
        order = {name: index for index, name in enumerate(self.layers)}
        return sorted(units, key=lambda unit: order[unit.name])

    def _held_aside(self) -> set[int]:
        """The ids of parameters in closures and plain lists, where code would find a shard."""
        tables = (PARAMETER_TABLE, BUFFER_TABLE)
        values = [v for x in self.layers.values() for k, v in vars(x).items() if k not in tables]
        found = reachable(values, lambda x: isinstance(x, _HOLDERS))
        return {id(x) for x in found if is_eager_parameter(x)}

    def _guesser(self, candidate: Candidate) -> Guesser:
        without = [*self.tables, *(part.name for part in candidate.parts)]
        return Guesser(candidate.name, self.subtree(candidate.name, without), self.group)

    def _is_block(self, name: str) -> bool:
        return bool(name) and isinstance(self.layers[name.rpartition(".")[0]], _LISTS)

    def _table(self, name: str, planned: bool) -> Any:
        layer, weight = self.layers[name], self._weight(name)
        if weight is None:
            raise self.refusal(
                name, "an embedding or a head must have a 2-D parameter called weight."
            )
        axis, problem = self._axis(name), ""
        if isinstance(layer, nn.Embedding) and (extras := embedding_extras(layer)):
            problem = f"a split embedding has no {extras[0]}."
        elif any(self._weight(n) is weight and self._axis(n) != axis for n in self.tables):
            problem = "another layer has the vocabulary on the other axis of their weight."
        elif weight.shape[axis] < self.group.nranks:
            problem = f"its vocabulary of {weight.shape[axis]} is less than the number of ranks."
        if problem and planned:
            raise self.refusal(name, problem)
        if id(weight) in self.held:
            problem = "a closure or a list holds its weight too."
        self.notes += [f"{name} is whole: {problem}"] * bool(problem)
        return None if problem else VocabularyUnit(name, layer, axis, self.group)

    def _wired(self, candidate: Candidate, guesser: Guesser, verify: bool) -> list[Split]:
        """Each guess with each way to keep its gradients right. See `Split`."""
        guesses = [replace(guess, maths=i) for i, guess in enumerate(candidate.guesses)]
        if candidate.experts:
            words = "by each expert's inner features"
            late = [replace(x, words=words, direct=False, late=True) for x in guesses]
            words = f"{words}, with a sum for each"
            early = [replace(x, words=words, direct=False, maths=-1 - x.maths) for x in guesses]
            return late + [x for x in early if len(x.local) == len(x.cuts) and x.rows]
        found = []
        for guess in guesses:
            summing = guesser.with_inner_sums(guess)
            direct = [summing, guess][: 1 + (summing.summed != guess.summed)]
            if candidate.parts or not guess.words.startswith(("by heads", "by inner")):
                found += direct if verify else [guess]
            else:
                found += [*direct[: 2 * verify], replace(guess, direct=False)]
        return found

    # With no plan.

    def _guessed(self, name: str) -> list[Candidate]:
        """From the leaves up: the innermost layer whose linears fit together is a unit."""
        layer = self.layers[name]
        if name in self.tables or Linear.of(name, layer) is not None:
            return []
        inner = [each for child in self.children[name] for each in self._guessed(child)]
        if isinstance(layer, nn.LayerList) or not (self.children[name] or parameter_table(layer)):
            return inner
        lists = [n for n in self.children[name] if isinstance(self.layers[n], nn.LayerList)]
        guesser = self._guesser(Candidate(name, [], parts=inner))
        attends = any(each.attends for each in inner)
        if not attends and (mixture := self._mixture(name, guesser, inner, lists)):
            return [mixture]
        if self._holds_blocks(name):
            return inner
        guesses = [] if attends else guesser.attention()
        found = Candidate(
            name, guesses or guesser.mlp(list(guesser.linears.values())), bool(guesses)
        )
        if not found.guesses:
            return inner
        own = self.size(guesser.layers)
        # An adapter is part of the layer that it adapts.
        found.parts = [x for x in inner if x.attends or 2 * self.size(self.subtree(x.name)) > own]
        return [*found.parts, found]

    def _holds_blocks(self, name: str) -> bool:
        """Its own linears then lie before or after those, and do not belong together."""
        return any(
            isinstance(layer, _LISTS)
            and any(len(self.children[n]) > 1 for n in self.children[path])
            for path, layer in self.subtree(name).items()
            if not (path != name and self._is_block(name))
        )

    def _mixture(
        self, name: str, guesser: Guesser, inner: list[Candidate], lists: list[str]
    ) -> Candidate | None:
        """A layer with stacked experts, or with a router and a list of experts."""
        ladders = [each.guesses for each in inner]
        if stacked := guesser.stacked_experts():
            ladders.append(stacked)
        else:
            names = {each.name for each in inner}
            counts = {len(self.children[n]) for n in lists if names.issuperset(self.children[n])}
            for each in (each for each in inner if each.experts):
                counts |= {x.shape[0] for x in self.layers[each.name].parameters() if x.ndim == 3}
            routes = any(x.ndim == 2 and counts & set(x.shape) for x in guesser.parameters.values())
            named = any(re.search("expert", each.name[len(name) :]) for each in inner)
            if not (name and counts - {0} and (routes or named)) or guesser.attention():
                return None
        guesses = [
            functools.reduce(operator.or_, (ladder[min(i, len(ladder) - 1)] for ladder in ladders))
            for i in range(max(map(len, ladders)))
        ]
        return Candidate(name, guesses, experts=True)

    def _worthwhile(self, candidates: list[Candidate]) -> list[Candidate]:
        """Without the small ones, and with the large tensors that none of them has."""
        taken = {name for each in candidates for name in self._guesser(each).layers}
        taken |= set(self.tables)
        for name, layer in self.layers.items():
            linear = Linear.of(name, layer) is not None
            matrices = any(x is not None and x.ndim > 1 for _, x in parameter_table(layer).items())
            if name not in taken and (linear or matrices) and not isinstance(layer, nn.Embedding):
                parts = [] if linear else [Candidate(child, []) for child in self.children[name]]
                candidates.append(Candidate(name, [], parts=parts))
                taken |= set(self.subtree(name) if linear else ())
        sizes: Counter[str] = Counter()
        for each in candidates:
            sizes[pattern_of(each.name)] += self.size(self._guesser(each).layers)
        total = sum(sizes.values())

        def is_large(each: Candidate) -> bool:
            share = 0.1 if not self._in_list(each.name) else 0.01 if each.guesses else 0.03
            return each.attends or sizes[pattern_of(each.name)] >= share * total

        return [each for each in candidates if is_large(each)]

    # With a plan.

    def _styled(self, styles: Mapping[str, Style], verify: bool) -> list[Candidate]:
        # Linears that hand split features to each other belong to the layer that runs both.
        open_ended = {
            name: style
            for name, style in styles.items()
            if (isinstance(style, Columns) and not style.gather_output)
            or (isinstance(style, Rows) and style.input_is_parallel)
        }
        members: dict[str, list[str]] = {}
        for name in styles:
            members.setdefault(self._meeting(name, open_ended), []).append(name)
        candidates = {name: Candidate(name, []) for name in members}
        for name, each in candidates.items():
            each.parts = [x for n, x in candidates.items() if n != name and is_inside(n, name)]
        for name, each in candidates.items():
            whole = Guesser(name, self.subtree(name), self.group)
            ladders = [self._of_style(whole, own, styles[own], verify) for own in members[name]]
            for part in each.parts:
                if any(is_inside(n, part.name) for ladder in ladders for n in ladder[0].roles):
                    raise self.refusal(part.name, f"it is part of {name}, which has a style too.")
            if each.parts:
                whole = self._guesser(each)
                ladders = [self._of_style(whole, own, styles[own], verify) for own in members[name]]
            rest = [ladder[0] for ladder in ladders[1:]]
            each.guesses = [functools.reduce(operator.or_, rest, x) for x in ladders[0]]
        return list(candidates.values())

    def _meeting(self, name: str, open_ended: Mapping[str, Style]) -> str:
        partners = [
            n
            for n, style in open_ended.items()
            if style.__class__ is not open_ended.get(name).__class__
        ]
        outer = name
        while name in open_ended and partners and not any(is_inside(n, outer) for n in partners):
            outer = outer.rpartition(".")[0]
        while isinstance(self.layers[outer], nn.LayerList):
            outer = outer.rpartition(".")[0]
        return outer

    def _of_style(self, guesser: Guesser, name: str, style: Style, verify: bool) -> list[Split]:
        layer = self.layers[name]

        def find(path: str) -> Linear:
            found = functools.reduce(
                lambda x, key: getattr(x, key, None), filter(None, path.split(".")), layer
            )
            if not isinstance(found, Layer):
                children = ", ".join(child for child, _ in layer.named_children()) or "none"
                raise self.refusal(
                    name, f"it has no {path}. A plan can name its sublayers: {children}."
                )
            linear = next((x for n, x in guesser.linears.items() if self.layers[n] is found), None)
            if linear is None or not (linear.is_stock or verify):
                raise self.refusal(
                    name,
                    f"{path or 'it'} is a {type(found).__name__}, and only an nn.Linear can be "
                    "split, alone or with LoRA's two matrices.",
                )
            return linear

        if isinstance(style, Attention):
            packed = isinstance(getattr(layer, style.qkv, None), Layer)
            columns = [find(n) for n in ([style.qkv] if packed else [style.q, style.k, style.v])]
            guesses = self._attention(guesser, name, style, columns, find(style.output), verify)
        elif isinstance(style, MLP):
            row = find(style.output)
            present = [n for n in MLP_INPUTS if isinstance(getattr(layer, n, None), Layer)]
            columns = [find(n) for n in style.inputs or present or ["up_proj"]]
            if not (guesses := list(guesser.by_features(columns, row))) or any(
                x.outputs % row.inputs for x in columns
            ):
                made = [x.outputs for x in columns]
                raise self.refusal(
                    name,
                    f"{made} features, of which {style.output} takes {row.inputs}, cannot be "
                    f"divided among {self.group.nranks} ranks.",
                )
        else:
            guesses = [self._single(guesser, find(""), style)]
        return guesses if verify else [guesses[0]]

    def _single(self, guesser: Guesser, linear: Linear, style: Any) -> Split:
        by_outputs = isinstance(style, Columns)
        size, parts = (linear.outputs, style.parts) if by_outputs else (linear.inputs, 1)
        try:
            ranges = split_features("features", size, self.group.nranks, style.block_size, parts)
        except (TypeError, ValueError) as error:
            raise self.refusal(linear.name, str(error)) from None
        whole = style.gather_output if by_outputs else not style.input_is_parallel
        split = guesser.linear(linear, by_outputs, ranges, whole=whole, siblings=(linear.name,))
        return replace(split, step=1, words="by the plan's Columns and Rows")

    def _attention(
        self,
        guesser: Guesser,
        name: str,
        style: Attention,
        columns: list[Linear],
        row: Linear,
        verify: bool,
    ) -> list[Split]:
        layer, widths = self.layers[name], [x.outputs for x in columns]
        counts = [getattr(layer, key) for key in _COUNTS if hasattr(layer, key)]
        size = style.head_dim or getattr(layer, "head_dim", None)
        if size is None and not counts:
            raise self.refusal(name, "it has no head_dim. Give the plan Attention(head_dim=...).")
        size = size or max(row.inputs // counts[0], 1)
        heads, key_values = row.inputs // size, (sum(widths) - row.inputs) // (2 * size)
        expected = [count * size for count in (heads, key_values, key_values)]
        fits = row.inputs == expected[0] and widths in (expected, [sum(expected)])
        if not fits or key_values < 1 or heads % key_values:
            raise self.refusal(
                name,
                f"linears that make {widths} features, and one that takes {row.inputs}, do not "
                f"form groups of heads of size {size}.",
            )
        implied = dict.fromkeys(_COUNTS, heads) | dict.fromkeys(_KEY_VALUE_COUNTS, key_values)
        for key, value in (implied | dict.fromkeys(style.widths, row.inputs)).items():
            stated = getattr(layer, key, None)
            if stated != value and (stated is not None or key in style.widths):
                raise self.refusal(name, f"its {key} is {stated}, but its weights imply {value}.")
            if not verify and stated is not None and key not in vars(layer):
                raise self.refusal(name, f"its {key} is a property, which cannot be changed.")
        if len(columns) == 1 and not (verify or style.packing or guesser.knows_its_packing()):
            raise self.refusal(
                name,
                "its q/k/v weight may be packed by parts or by groups. With verify=False, give it "
                'Attention(packing="parts") or Attention(packing="groups").',
            )
        if not (guesses := list(guesser.by_heads(columns, row, heads, style))):
            raise self.refusal(
                name,
                f"its {heads} heads, with {key_values} key-value heads, leave one of "
                f"{self.group.nranks} ranks without any.",
            )
        return guesses

    # Blocks.

    def lists_of_blocks(self, units: Sequence[Unit]) -> list[Blocks]:
        """Each outermost list whose entries hold units, with the layer that runs it."""
        inner = [unit.name for unit in units if not isinstance(unit, VocabularyUnit)]
        holders = {
            dotted(*name.split(".")[:n]) for name in inner for n in range(name.count(".") + 2)
        }
        found, done = [], [unit.name for unit in units if not unit.surrounds]
        for name, layer in self.layers.items():
            if not isinstance(layer, _LISTS) or any(is_inside(name, outer) for outer in done):
                continue
            children = self.children[name]
            used = [i for i, n in enumerate(children) if n in holders and self.children[n]]
            if used and not any(isinstance(self.layers[n], nn.LayerList) for n in children):
                trunk = name
                while trunk and isinstance(self.layers[trunk], nn.LayerList):
                    trunk = trunk.rpartition(".")[0]
                blocks = {n: self.layers[n] for n in children[used[0] : used[-1] + 1]}
                found.append(Blocks(trunk, self.layers[trunk], blocks))
                done.append(name)
        return found


def _keeps_ties(split: Split, parameters: Mapping[str, Any]) -> bool:
    """A parameter with two names must be cut in one way."""
    cuts: dict[int, Any] = {}
    return all(
        cuts.setdefault(id(x), split.cuts.get(n)) == split.cuts.get(n)
        for n, x in parameters.items()
    )


def _matches(name: str, pattern: str) -> bool:
    """A pattern covers the last components of a name, and a `*` stays within one of them."""
    wanted, present = pattern.split("."), name.split(".")
    if len(present) < len(wanted) or bool(name) != bool(pattern):
        return False
    return all(map(fnmatchcase, present[-len(wanted) :], wanted))
