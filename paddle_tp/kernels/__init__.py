"""The back ends: matmuls and row passes over one chunk of logits."""
