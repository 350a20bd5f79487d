"""The vocabulary-parallel embedding and head."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_tp as tp
from support import reference
from support.cases import assert_close, numbers, tensor

pytestmark = pytest.mark.on(1, 2, 3, 4)
TABLE = np.random.default_rng(0).integers(-8, 8, (11, 6)) / 8
IDS = np.random.default_rng(1).integers(0, 11, (3, 9))


class Tied(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        start = paddle.nn.initializer.Assign(TABLE)
        self.embedding = tp.nn.VocabParallelEmbedding(11, 6, paddle.ParamAttr(initializer=start))
        self.head = tp.nn.ParallelLMHead(6, 11, has_bias=True, tied_to=self.embedding)

    def forward(self, ids):
        return self.head(self.embedding(ids), ids, shift=True)


def dense_loss():
    table, bias = reference.leaf(TABLE), reference.leaf(np.zeros(11))
    loss = reference.cross_entropy(table[IDS] @ table.T + bias, IDS, shift=True)
    loss.backward()
    return loss, table.grad, bias.grad


def test_a_tied_model_matches_dense_and_holds_only_its_shard(group):
    model, rows = Tied(), slice(*tp.shard_range(11, group))
    assert [p.shape[0] for p in model.parameters()] == [rows.stop - rows.start] * 2
    assert all(p.is_distributed == (group is not None) for p in model.parameters())
    loss, expected = model(tensor(IDS)), dense_loss()
    loss.backward()
    assert_close(loss, expected[0])
    assert_close(model.embedding.weight.grad, expected[1][rows])
    assert_close(model.head.bias.grad, expected[2][rows])
    assert_close(model.head(model.embedding(tensor(IDS))), TABLE[IDS] @ TABLE.T)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_tied_half_precision_weight_collects_both_gradients_in_main_grad(group, dtype):
    model = Tied()
    model.to(dtype=dtype)
    MixPrecisionLayer(model, dtype)(tensor(IDS)).backward()
    expected = dense_loss()[1].numpy()
    rows = slice(*tp.shard_range(11, group))
    assert_close(model.head.weight.main_grad, expected[rows], 2**-7, floor=np.abs(expected).max())


def test_one_seed_gives_the_dense_layers_start(group):
    dense = paddle.nn.Embedding(11, 6)
    paddle.seed(0)
    sharded = tp.nn.VocabParallelEmbedding(11, 6)
    assert_close(sharded.weight, numbers(dense.weight)[slice(*tp.shard_range(11, group))], 0)


def test_an_untied_head_can_keep_its_logits_sharded(group):
    head = tp.nn.ParallelLMHead(6, 11, gather_output=False)
    assert head.bias is None
    assert_close(head(tensor(TABLE)), TABLE @ numbers(head.weight))


@pytest.mark.parametrize("bad", [11, -1])
def test_an_id_out_of_range_on_one_rank_fails_on_all(group, bad):
    ids = paddle.to_tensor([0, bad if group is None or group.rank == 1 else 1])
    with pytest.raises(ValueError, match=rf"ids holds {bad}, outside the vocabulary \[0, 11\)"):
        Tied().embedding(ids)


def test_layers_that_cannot_be_built_say_why(group):
    with pytest.raises(ValueError, match="tied_to has 11 rows of 6"):
        tp.nn.ParallelLMHead(6, 12, tied_to=Tied().embedding)
    with pytest.raises(TypeError, match="shift can only be given together with labels"):
        Tied().head(tensor(TABLE), shift=True)
    if group:
        with pytest.raises(ValueError, match=f"among {group.nranks} ranks"):
            tp.nn.VocabParallelEmbedding(1, 6)
