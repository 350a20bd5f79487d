"""Dense state dicts, checkpoints and gradient clipping. `paddle_tp.nn` exports them."""
