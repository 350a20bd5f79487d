"""What lets fleet run on CPU ranks. Only `init` applies it, and only on gloo."""
