"""Seeded random heads against float64, on each back end, whole and sharded."""

import pytest

from support import properties
from support.properties import seeds


@pytest.mark.parametrize("seed", seeds(0, 60))
def test_cross_entropy_matches_the_dense_head(seed, group, backend):
    properties.check_random_cross_entropy(seed, group, backend)


@pytest.mark.parametrize("seed", seeds(100, 40))
def test_log_probs_match_the_dense_head(seed, group, backend):
    properties.check_random_log_probs(seed, group, backend)


@pytest.mark.parametrize("seed", seeds(200, 40))
def test_distillation_matches_the_dense_heads(seed, group, backend):
    properties.check_random_distillation(seed, group, backend)


@pytest.mark.parametrize("seed", seeds(300, 25))
def test_cross_entropy_of_stored_logits_matches_dense(seed, group, backend):
    properties.check_random_stored_logits(seed, group, backend)


@pytest.mark.parametrize("seed", seeds(400, 25))
def test_top_k_matches_a_dense_sort(seed, group, backend):
    properties.check_random_top_k(seed, group, backend)
