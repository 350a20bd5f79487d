"""A pretrained model's head, with its hidden states over Python's own documentation."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(__file__).parent.parent / "build" / "heads"


def real_head(model: str = SMOLLM2, tokens: int = 2048) -> Path:
    """An .npz file with `hidden` [N, H], `weight` [V, H] and `labels`. It is made once."""
    path = CACHE / f"{model.replace('/', '-')}-{tokens}.npz"
    if path.exists():
        return path
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "\n\n".join(topics[name] for name in ("objects", "execmodel", "exceptions"))
    ids = torch.tensor(AutoTokenizer.from_pretrained(model)(text).input_ids[: tokens + 1])
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    windows = ids[:-1].split(network.config.max_position_embeddings)
    with torch.no_grad():
        hidden = torch.cat([network.base_model(w[None]).last_hidden_state[0] for w in windows])
    weight = network.get_output_embeddings().weight.detach()
    CACHE.mkdir(parents=True, exist_ok=True)
    np.savez(path, hidden=hidden.numpy(), weight=weight.numpy(), labels=ids[1:].numpy())
    return path
