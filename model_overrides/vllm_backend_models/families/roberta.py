from dataclasses import replace

from vllm_backend_models.blocks.encoder_inputs import EncoderInputs
from vllm_backend_models.families import bert

_HEADS = "Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"

FAMILY = replace(
    bert.FAMILY,
    name="RoBERTa",
    architectures=tuple(body + head for body in ("Roberta", "XLMRoberta") for head in _HEADS),
    other_decoders=("roberta",),
    encoder_inputs=EncoderInputs(after_padding=True),
)
