"""Sharded matmuls and the vocabulary-parallel embedding, as functions."""
