"""Folders that `transformers` writes, and what it computes from ours.

PaddleNLP's and PaddleFormers' environments cannot hold `transformers`, so there `ask` runs this
file in the development environment beside them. It imports no Paddle.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys

SIZES = {
    "vocab_size": 47,
    "hidden_size": 48,
    "intermediate_size": 26,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 32,
    "pad_token_id": None,
}
FAMILIES = {
    "Llama": {"tie_word_embeddings": True},
    "Qwen2": {"tie_word_embeddings": False},
    "Qwen3": {"tie_word_embeddings": True, "head_dim": 4},
}
IDS = [[5, 46, 1, 17, 30, 2, 24], [9, 9, 41, 3, 12, 28, 33]]


def write(folder, family):
    """A tiny model with random weights: Qwen2 in many files, Qwen3 in bfloat16."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, float(parameter.ndim == 1) / 2, 0.15)
    model.to(torch.bfloat16 if family == "Qwen3" else torch.float32)
    model.save_pretrained(folder, max_shard_size=20_000 if family == "Qwen2" else "1GB")
    return run(folder)


def run(folder, ids=IDS, columns=64):
    """The next-token loss and the first logits, in float64. Every weight must be found and used."""
    import torch
    import transformers

    model, names = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, output_loading_info=True
    )
    assert not any(names.values()), names
    with torch.no_grad():
        logits = model(ids := torch.tensor(ids)).logits
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    return {"loss": loss.item(), "logits": logits[..., :columns].tolist()}


def answer(calls):
    return [globals()[name](*arguments) for name, *arguments in calls]


def ask(*calls):
    """The results of calls such as ("run", folder), on every rank."""
    from support.training import on_first_rank

    text = json.dumps(calls, default=str)

    def attempt():
        if importlib.util.find_spec("torch"):
            return answer(json.loads(text))
        python = os.path.join(re.sub("-(nlp|formers)$", "", sys.prefix), "bin", "python")
        command = [python, "-I", __file__, text]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        return done.stderr if done.returncode else json.loads(done.stdout.splitlines()[-1])

    results = on_first_rank(attempt)
    assert isinstance(results, list), results
    return results


def next_token_loss(model, ids):
    """For a library's model, which does not shift its labels."""
    return model(ids[:, :-1], labels=ids[:, 1:])[0]


def assert_round_trip(builders, folder):
    """Each (family, build) has the loss that `transformers` has, and after a step, its logits."""
    import numpy as np
    import paddle

    import paddle_tp as tp

    hubs = [folder / f"hub-{n}" for n in range(len(builders))]
    written = ask(
        *(("write", hub, family) for hub, (family, _) in zip(hubs, builders, strict=True))
    )
    ids, ours = paddle.to_tensor(IDS), []
    for hub, (_, build), expected in zip(hubs, builders, written, strict=True):
        loss = next_token_loss(model := tp.parallelize(build(hub), weights=hub), ids)
        np.testing.assert_allclose(float(loss), expected["loss"], 0, 2e-5, err_msg=hub.name)
        loss.backward()
        paddle.optimizer.SGD(0.1, model.parameters()).step()
        model.eval()
        ours.append(model(ids)[0].numpy())
        assert np.abs(ours[-1] - expected["logits"]).max() > 1e-3
        if hasattr(model, "lora_config"):
            with np.testing.assert_raises_regex(ValueError, "not merged"):
                tp.nn.save_pretrained(model, f"{hub}-tuned")
            model.merge()
        tp.nn.save_pretrained(model, f"{hub}-tuned")
    for logits, tuned in zip(ours, ask(*(("run", f"{hub}-tuned") for hub in hubs)), strict=True):
        np.testing.assert_allclose(logits, tuned["logits"], atol=2e-5)


if __name__ == "__main__":
    print(json.dumps(answer(json.loads(sys.argv[1]))))
