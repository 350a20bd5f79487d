"""`patch`: the fused head inside a model that exists already.

The model's own `forward` runs, with some of Paddle's functions intercepted (`interception`):

1. A matmul with a vocabulary-sized weight (`products`) returns lazy logits (`lazy`), which hold its
   factors: the hidden states, the weight and the bias.
2. A reshape, slice, cast, bias, scale or softcap changes those factors (`rules`). Anything else
   turns the lazy logits into real ones, by replaying the calls that the model made.
3. A cross entropy of lazy logits becomes `linear_cross_entropy` (`losses`, `criteria`).
4. When the call ends, returned logits that such a loss consumed become None, and all others that
   anything still holds become real (`outputs`).

`fusion` ties this to one model, `trainers` to Trainers, and `libraries` to the functions that
PaddleNLP's models share. `patching` is the entry, and `site` that of `paddle-tp run`.
"""
