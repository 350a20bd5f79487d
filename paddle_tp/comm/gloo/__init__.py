"""What lets fleet run on CPU ranks. Only `init` applies it, and only on gloo.

`repairs` is the entry. `stores`, `mailboxes` and `fleet_ops` serve both modes, and `nccl`,
`nccl_kernels`, `streams` and `wire` make strict ranks behave as NCCL ranks do.
"""
