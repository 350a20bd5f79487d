"""Models made of random parts are right or refused, and rounding alone refuses nothing."""

import copy
import random
from functools import partial

import paddle
import pytest
from paddle import nn

from paddle_tp.ops import matmul
from support import splits, unusual
from support.plain_models import batch
from support.unusual import LM, MLP, Attention, Block

OPTIMIZERS = [
    partial(paddle.optimizer.SGD, 0.3),
    partial(paddle.optimizer.Momentum, 0.2, weight_decay=0.01),
    # A smaller epsilon would blow up the rounding of gradients that are 0.
    partial(paddle.optimizer.AdamW, 0.02, epsilon=1e-3),
]
# The usual plan cannot name the linears of these.
UNNAMED_ATTENTIONS = [unusual.Packed, unusual.PackedByGroup, unusual.Latent]
UNNAMED_MLPS = [
    unusual.sequential,
    unusual.ListedExperts,
    unusual.StackedExperts,
    unusual.NormalisedExperts,
]


def composed(rng, planned):
    """The model, and the names of its parts."""
    names, odd = [], 0.25 if planned else 0.6  # one odd part may be enough for a plan's refusal

    def pick(usual, others):
        part = rng.choice(others if rng.random() < odd else usual)
        names.append(getattr(part, "__name__", repr(part)))
        return part

    attentions = [partial(Attention, key_values) for key_values in (1, 2, 3, 6)]
    blocks = [
        pick([Block, unusual.Parallel], unusual.BLOCKS)(
            pick(attentions + ([] if planned else UNNAMED_ATTENTIONS), unusual.ATTENTIONS),
            pick([MLP] + ([] if planned else UNNAMED_MLPS), unusual.MLPS),
        )
        for _ in range(2)
    ]
    return pick([LM], unusual.MODELS)(*blocks, tied=rng.random() < 0.5), names


@pytest.mark.on(2, 3)
@pytest.mark.parametrize("sequence", [False, True], ids=["tensor", "sequence"])
@pytest.mark.parametrize(
    "seed", [0, 3, *(pytest.param(n, marks=pytest.mark.large) for n in (1, 2, 4, 5, 6, 7))]
)
def test_a_random_model_trains_to_its_twins_weights(seed, sequence, group):
    """Only a plan may be refused, and then the model is the dense one again."""
    rng, planned = random.Random(f"{seed} {sequence} {group.nranks}"), seed % 4 == 3
    model, names = composed(rng, planned)
    print(*names)
    model, twin = splits.with_twin(model)
    plan = splits.USUAL_PLAN if planned else None
    message = splits.refusal(model, plan, sequence_parallel=sequence)
    assert planned or not message, message
    optimizer = rng.choice(OPTIMIZERS)

    def clipped(parameters):
        return optimizer(parameters=parameters, grad_clip=nn.ClipGradByGlobalNorm(0.5))

    lengths = [rng.randint(2, 9) for _ in range(3)]
    splits.assert_trains_to_the_twins_weights(model, twin, clipped, lengths)


def to_tf32(x):
    """Rounded to 11 significant bits, by Veltkamp's splitting."""
    if x.dtype != paddle.float32:
        return x
    scaled = x * (2**13 + 1)
    return scaled - (scaled - x)


def emulate_tf32(monkeypatch):
    """Both factors of each product are rounded, in backward too."""
    exact = paddle.matmul

    def product(x, y, *args, **keywords):
        result = exact(to_tf32(x), to_tf32(y), *args, **keywords)
        if not result.stop_gradient:
            result.register_hook(to_tf32)
        return result

    def linear(layer, x):
        y = product(x, layer.weight)
        return y if layer.bias is None else y + layer.bias

    monkeypatch.setattr(paddle, "matmul", product)
    monkeypatch.setattr(nn.Linear, "forward", linear)


def emulate_bfloat16(monkeypatch):
    """A CPU has no such matmul, so it sums in float32 and rounds the result, as a GPU does."""
    monkeypatch.setattr(
        nn.Linear, "forward", lambda layer, x: matmul.linear(x, layer.weight, layer.bias)
    )


@pytest.mark.on(2)
@pytest.mark.large
@pytest.mark.parametrize(
    ("arithmetic", "experts", "sequence"),
    [
        ("bfloat16", False, True),
        ("bfloat16", True, False),
        ("tf32", False, False),
        ("tf32", True, True),
    ],
    ids=["bfloat16", "bfloat16-experts", "tf32", "tf32-experts"],
)
def test_rounding_raises_no_false_alarm_in_32_blocks(arithmetic, experts, sequence, monkeypatch):
    mlp = partial(unusual.ListedExperts, 3) if experts else MLP
    model = unusual.initialised(LM(*(Block(Attention, mlp) for _ in range(32))))
    if arithmetic == "bfloat16":
        emulate_bfloat16(monkeypatch)
        model.to(dtype="bfloat16")
    else:
        emulate_tf32(monkeypatch)
    with paddle.no_grad():
        expected = float(copy.deepcopy(model)(batch(), batch()))
    assert not splits.parallelized(model, sequence_parallel=sequence)
    splits.assert_fast(model)
    loss = model(batch(), batch())
    loss.backward()
    assert float(loss) == pytest.approx(expected, rel=0.05)
