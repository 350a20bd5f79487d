"""`patch`: the fused head inside a model that exists already.

The model's own `forward` runs. While it does, a few of Paddle's functions are intercepted:

1. A matmul with a vocabulary-sized weight returns a stand-in (`products`, `deferred`), which holds
   the hidden states and the weight (`factors`).
2. A reshape, slice, cast, bias, scale or softcap changes those factors (`rules`). Anything else
   makes the real logits, by replaying the calls that the model made.
3. A cross entropy of the stand-in becomes `linear_cross_entropy` (`losses`, `criteria`).

`interception` and `operations` put these in place for one call, and `fusion` ties them to a model.
"""
