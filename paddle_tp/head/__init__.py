"""The fused head. A call goes from `api` through `prepare` and `autograd` to `loop`."""
