from dataclasses import replace

from vllm_backend_models.blocks.summed_embeddings import SummedEmbeddings
from vllm_backend_models.families import bert

_HEADS = "Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"

FAMILY = replace(
    bert.FAMILY,
    name="RoBERTa",
    architectures=tuple(body + head for body in ("Roberta", "XLMRoberta") for head in _HEADS),
    other_decoders=("roberta",),
    summed_embeddings=SummedEmbeddings(after_padding=True),
)
