"""The models that `patch` knows: one row for each, and how a class is matched with its row."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

NLP, FORMERS = "paddlenlp", "paddleformers"


@dataclass(frozen=True)
class Family:
    """Classes go by their full names, so that the table imports nothing."""

    model: str
    pipe: str | None
    heads: tuple[str, ...]  # the classes whose `forward` is the plain matmul
    criteria: tuple[str, ...]
    weight: str = "weight"  # the head's attribute
    transposed: bool | str = False  # whether it is [V, H], or the head's attribute that says so
    ignore_index: str = "loss_func.ignore_index"  # the criterion's attribute
    gathers_sequence: bool = True  # the head does, under `config.sequence_parallel`
    takes_mask: bool = False  # the model hands a `loss_mask` argument to its criterion
    softcap: str | None = None  # the config's attribute, if the model caps its head's logits

    @property
    def library(self) -> str:
        return self.model.split(".")[0]

    def is_transposed(self, head: Any) -> bool:
        rule = self.transposed
        return bool(attrgetter(rule)(head) if isinstance(rule, str) else rule)


def _nlp(folder: str, prefix: str, pipe: bool = True, **details: Any) -> Family:
    home = f"{NLP}.transformers.{folder}.modeling"
    return Family(
        f"{home}.{prefix}ForCausalLM",
        f"{home}_pp.{prefix}ForCausalLMPipe" if pipe else None,
        (f"{home}.{prefix}LMHead",),
        (f"{home}.{prefix}PretrainingCriterion",),
        **details,
    )


def _formers(folder: str, name: str, pipe: str | None = None, **details: Any) -> Family:
    home, shared = f"{FORMERS}.transformers.{folder}.modeling", f"{FORMERS}.nn"
    return Family(
        f"{home}.{name}",
        pipe,
        (f"{shared}.lm_head.LMHead", f"{shared}.pp_model.LMHeadPipe"),
        (f"{shared}.criterion.interface.CriterionLayer", f"{shared}.pp_model.CriterionLayerPipe"),
        transposed=True,
        ignore_index="ignored_index",
        **details,
    )


FAMILIES = (
    _nlp("llama", "Llama", transposed="transpose_y"),
    _nlp("qwen2", "Qwen2", transposed="transpose_y"),
    _nlp("qwen2_moe", "Qwen2Moe"),
    _nlp("mistral", "Mistral", pipe=False, gathers_sequence=False),
    _nlp("mixtral", "Mixtral", pipe=False),
    _nlp("gemma", "Gemma", transposed="config.tie_word_embeddings"),
    _nlp("qwen", "QWen"),
    _nlp("gpt", "GPT", transposed="transpose_y"),
    _nlp(
        "bloom",
        "Bloom",
        pipe=False,
        weight="decoder_weight",
        transposed=True,
        ignore_index="ignore_index",
        gathers_sequence=False,
    ),
    _formers("deepseek_v3", "DeepseekV3ForCausalLM"),
    _formers("ernie4_5", "Ernie4_5ForCausalLM", takes_mask=True),
    _formers("ernie4_5_moe", "Ernie4_5_MoeForCausalLM", takes_mask=True),
    _formers("gemma3_text", "Gemma3ForCausalLM", softcap="final_logit_softcapping"),
    _formers("glm4_moe", "Glm4MoeForCausalLMDeprecated"),
    _formers("glm4v_moe", "Glm4vMoeForConditionalGeneration"),
    _formers("gpt_oss", "GptOssForCausalLM"),
    # The Pipe models of PaddleFormers share one base, so this row stands for them all.
    _formers("llama", "LlamaForCausalLM", f"{FORMERS}.nn.pp_model.GeneralModelForCausalLMPipe"),
    _formers("paddleocr_vl", "PaddleOCRVLForConditionalGeneration", takes_mask=True),
    _formers("phi3", "Phi3ForCausalLM", takes_mask=True),
    _formers("qwen2", "Qwen2ForCausalLMDeprecated"),
    _formers("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration"),
    _formers("qwen2_moe", "Qwen2MoeForCausalLMDeprecated"),
    _formers("qwen3", "Qwen3ForCausalLMDeprecated"),
    _formers("qwen3_moe", "Qwen3MoeForCausalLMDeprecated"),
    _formers("qwen3_next", "Qwen3NextForCausalLM"),
    _formers("qwen3_vl", "Qwen3VLForConditionalGenerationDeprecated"),
    _formers("qwen3_vl_moe", "Qwen3VLMoeForConditionalGenerationDeprecated"),
)


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def ancestry(layer: Any) -> set[str]:
    return {full_name(cls) for cls in type(layer).__mro__}


def forward_owner(layer: Any) -> str:
    """The class whose `forward` runs. A subclass with its own may do anything to the logits."""
    owners = (cls for cls in type(layer).__mro__ if "forward" in vars(cls))
    return full_name(next(owners, type(layer)))


def family_of(model: Any) -> Family:
    owner, names = forward_owner(model), ancestry(model)
    for family in FAMILIES:
        if owner == family.model or (family.pipe in names and owner.startswith("paddle.")):
            return family
    library = next((name for name in (NLP, FORMERS) if owner.startswith(name)), None)
    known = [f.model.rsplit(".", 1)[1] for f in FAMILIES if f.library == (library or NLP)]
    raise TypeError(
        f"patch does not know the forward of {full_name(type(model))}, and left it unchanged. Of "
        f"{library or NLP} it knows {', '.join(known)}. In any other model, call "
        "paddle_tp.linear_cross_entropy in place of the head and the criterion."
    )
