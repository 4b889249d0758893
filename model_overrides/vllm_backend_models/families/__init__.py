"""The families whose forward we replace, one file each."""

from typing import Any

from vllm_backend_models.families.hunyuan import HUNYUAN
from vllm_backend_models.families.llama import LLAMA
from vllm_backend_models.families.mistral import MISTRAL
from vllm_backend_models.families.qwen2 import QWEN2
from vllm_backend_models.families.qwen3 import QWEN3
from vllm_backend_models.family import Family

FAMILIES = (HUNYUAN, LLAMA, MISTRAL, QWEN2, QWEN3)


def find_family(config: Any) -> Family | None:
    """Goes by the config: many families share one vLLM class."""
    architectures = set(config.architectures or ())
    return next((each for each in FAMILIES if architectures & set(each.architectures)), None)
