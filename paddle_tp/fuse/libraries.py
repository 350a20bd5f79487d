"""The libraries' names. Classes go by their full names, so that nothing here imports them."""

from types import MappingProxyType
from typing import Any

NLP, FORMERS, FLEET = "paddlenlp", "paddleformers", "paddlefleet"
TRAINER_MODULES = tuple(f"{library}.trainer.trainer" for library in (NLP, FORMERS, FLEET))

# The prefix and folder of each PaddleNLP model whose criterion has an adapter.
NLP_FAMILIES = MappingProxyType(
    {
        "Bloom": "bloom",
        "Gemma": "gemma",
        "GPT": "gpt",
        "Llama": "llama",
        "Mistral": "mistral",
        "Mixtral": "mixtral",
        "QWen": "qwen",
        "Qwen2": "qwen2",
        "Qwen2Moe": "qwen2_moe",
    }
)


def nlp_module(family: str) -> str:
    return f"{NLP}.transformers.{NLP_FAMILIES[family]}.modeling"


def ancestry(value: Any) -> set[str]:
    return {f"{cls.__module__}.{cls.__qualname__}" for cls in type(value).__mro__}


def is_trainer(value: Any) -> bool:
    return not ancestry(value).isdisjoint(f"{module}.Trainer" for module in TRAINER_MODULES)
