"""Which style each layer of a model gets, from a plan or from the usual names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

from paddle.nn import Layer

from paddle_tp._paddle.layers import parameter_table
from paddle_tp.plan.styles import MLP, Attention, Style, Vocabulary

MLP_INPUTS = ("gate_proj", "up_proj", "gate_up_proj", "gate_up_fused_proj")


@dataclass(frozen=True)
class Match:
    """A layer of the model, with its dotted name and its style."""

    name: str
    layer: Layer
    style: Style

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"parallelize cannot split {describe(self.name, self.layer)}: {reason}")


def describe(name: str, layer: Layer) -> str:
    return f"{name or 'the model'} ({type(layer).__name__})"


def is_inside(name: str, outer: str) -> bool:
    """Whether the layer `name` is `outer` or one of its sublayers."""
    return not outer or f"{name}.".startswith(f"{outer}.")


def every_path(layer: Layer, name: str = "") -> Iterator[tuple[str, Layer]]:
    """`named_sublayers`, but a layer that has two parents comes under both names."""
    yield name, layer
    for key, child in layer.named_children():
        yield from every_path(child, f"{name}.{key}".lstrip("."))


def match_layers(model: Layer, plan: Any) -> list[Match]:
    layers = dict(model.named_sublayers(include_self=True))
    styles = _usual(layers) if plan is None else _planned(layers, plan)
    # What shares its weight with a split embedding or head must know that it is split.
    tables = {
        id(parameter_table(layers[name]).get("weight"))
        for name, style in styles.items()
        if isinstance(style, Vocabulary)
    } - {id(None)}
    for name, layer in layers.items():
        if id(parameter_table(layer).get("weight")) in tables:
            styles.setdefault(name, Vocabulary())
    matches = [Match(name, layer, styles[name]) for name, layer in layers.items() if name in styles]
    for outer, inner in pairwise(matches):
        if is_inside(inner.name, outer.name) and not isinstance(outer.style, Vocabulary):
            raise inner.refusal(
                f"it is part of {outer.name or 'the model'}, which has a style too."
            )
    return matches


def _usual(layers: Mapping[str, Layer]) -> dict[str, Style]:
    styles: dict[str, Style] = {}
    for name, layer in layers.items():
        children = [child for child, _ in layer.named_children()]
        if name.rpartition(".")[2] in ("embed_tokens", "lm_head"):
            if parameter_table(layer).get("weight") is not None:
                styles[name] = Vocabulary()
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
            f"parallelize found none of the usual names in this {type(layers['']).__name__}, such "
            f"as embed_tokens, q_proj, up_proj or lm_head. Pass a plan. {_some(layers)}"
        )
    return styles


def _planned(layers: Mapping[str, Layer], plan: Any) -> dict[str, Style]:
    if not isinstance(plan, Mapping):
        raise TypeError(f"plan must be a dict from patterns to styles, got {type(plan).__name__}.")
    if not plan:
        raise ValueError("plan is empty, and so matches nothing. Pass None for the usual names.")
    styles: dict[str, Style] = {}
    for pattern, style in plan.items():
        if not isinstance(pattern, str) or not isinstance(style, Style):
            raise TypeError(
                "plan must map patterns of layer names to styles, such as "
                f'{{"layers.*.mlp": paddle_tp.plan.MLP()}}, but maps {pattern!r} to {style!r}.'
            )
        if not (names := [name for name in layers if _matches(name, pattern)]):
            raise ValueError(f"The plan's pattern {pattern!r} matches no layer. {_some(layers)}")
        for name in names:
            if styles.setdefault(name, style) != style:
                raise Match(name, layers[name], style).refusal("the plan gives it two styles.")
    return styles


def _matches(name: str, pattern: str) -> bool:
    """A pattern covers the last components of a name, and a `*` stays within one of them."""
    wanted, present = pattern.split("."), name.split(".")
    if len(present) < len(wanted) or bool(name) != bool(pattern):
        return False
    return all(map(fnmatchcase, present[-len(wanted) :], wanted))


def _some(layers: Mapping[str, Layer]) -> str:
    kinds = dict.fromkeys(
        ".".join("*" if part.isdigit() else part for part in name.split("."))
        for name in layers
        if name
    )
    return f"The model's layers include {', '.join(list(kinds)[:20]) or 'none'}."
