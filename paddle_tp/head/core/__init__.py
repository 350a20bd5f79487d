"""The chunk loop, its sources of logits and its objectives. Nothing here imports a framework."""
