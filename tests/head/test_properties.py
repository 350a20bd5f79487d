"""Seeded random heads against float64, on each back end, whole and sharded."""

import pytest

from support import properties

pytestmark = pytest.mark.on(1, 2, 3)


@pytest.mark.on(1, 2, 3, 4)
@pytest.mark.parametrize("seed", range(60))
def test_cross_entropy_matches_the_dense_head(seed, group, backend):
    properties.check_random_cross_entropy(seed, group, backend)


@pytest.mark.parametrize("seed", range(100, 140))
def test_log_probs_match_the_dense_head(seed, group, backend):
    properties.check_random_log_probs(seed, group, backend)


@pytest.mark.parametrize("seed", range(200, 240))
def test_distillation_matches_the_dense_heads(seed, group, backend):
    properties.check_random_distillation(seed, group, backend)


@pytest.mark.parametrize("seed", range(300, 325))
def test_cross_entropy_of_stored_logits_matches_dense(seed, group, backend):
    properties.check_random_stored_logits(seed, group, backend)


@pytest.mark.parametrize("seed", range(400, 425))
def test_top_k_matches_a_dense_sort(seed, group, backend):
    properties.check_random_top_k(seed, group, backend)
