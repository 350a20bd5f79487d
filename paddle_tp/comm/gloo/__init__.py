"""What lets fleet run on CPU ranks. Only `init` applies it, and only on gloo.

`repairs` is the entry. `stores` and `mailboxes` serve both modes, and `nccl` and `wire` make
strict ranks behave as NCCL ranks do.
"""
