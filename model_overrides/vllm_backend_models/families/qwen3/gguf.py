"""The `qwen3` and `qwen3vl` architectures."""

from dataclasses import replace

from vllm_backend_models.families.qwen2.gguf import qwen_config, text_of_image_model
from vllm_backend_models.gguf.architecture import Architecture
from vllm_backend_models.gguf.encoders import classifies, label_config, restore_matrices
from vllm_backend_models.gguf.parameters import Parameters
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import ATTENTION, HEAD_NORMS, MLP, NORMS, OUTER


def _reranker_config(settings: ModelSettings) -> Config:
    settings.ignore("rope.dimension_sections", "n_deepstack_layers")  # Qwen3-VL's have these.
    if len(label_config(settings)["id2label"]) != 2:
        raise settings.invalid("classifier.output_labels", "yes and no")
    return qwen_config(settings) | {"num_labels": 1}


def _restore_score(parameters: Parameters, settings: ModelSettings) -> None:
    """Takes the row of "no" from that of "yes". The result's sigmoid is the softmax of the two."""
    restore_matrices(parameters, settings)
    score = parameters["score.weight"].changed(lambda rows: rows[:1] - rows[1:])
    parameters["score.weight"] = replace(score, shape=(score.shape[0] - 1, score.shape[1]))


_QWEN3 = Architecture(
    {"qwen3": "Qwen3ForCausalLM"},
    NORMS | ATTENTION | HEAD_NORMS | MLP,
    qwen_config,
    variant=lambda model: _RERANKER if classifies(model) else None,
)
_RERANKER: Architecture = replace(
    _QWEN3,
    classes={"qwen3": "Qwen3ForSequenceClassification"},
    config=_reranker_config,
    restore=_restore_score,
    outer_names=OUTER | {"cls.output": "score"},
    adopt=lambda original: original | {"num_labels": 1},
)
ARCHITECTURES = {"qwen3": _QWEN3, "qwen3vl": text_of_image_model(_QWEN3)}
