"""The families whose forward we replace, one file each."""

from typing import Any

from vllm_backend_models.families.chatglm import CHATGLM
from vllm_backend_models.families.chatglm_6b import CHATGLM_6B
from vllm_backend_models.families.ernie import ERNIE
from vllm_backend_models.families.gemma import GEMMA
from vllm_backend_models.families.gemma2 import GEMMA2
from vllm_backend_models.families.gpt_neox import GPT_NEOX
from vllm_backend_models.families.gpt_oss import GPT_OSS
from vllm_backend_models.families.hunyuan import HUNYUAN
from vllm_backend_models.families.llama import LLAMA
from vllm_backend_models.families.minicpm import MINICPM
from vllm_backend_models.families.mistral import MISTRAL
from vllm_backend_models.families.mllama import MLLAMA
from vllm_backend_models.families.openelm import OPENELM
from vllm_backend_models.families.phi import PHI
from vllm_backend_models.families.phi3 import PHI3
from vllm_backend_models.families.qwen2 import QWEN2
from vllm_backend_models.families.qwen2_vl import QWEN2_VL
from vllm_backend_models.families.qwen3 import QWEN3
from vllm_backend_models.families.qwen3_moe import QWEN3_MOE
from vllm_backend_models.families.recurrent_gemma import RECURRENT_GEMMA
from vllm_backend_models.families.smolvlm import SMOLVLM
from vllm_backend_models.family import Family

FAMILIES = (
    CHATGLM_6B,
    CHATGLM,
    ERNIE,
    GEMMA,
    GEMMA2,
    GPT_NEOX,
    GPT_OSS,
    HUNYUAN,
    LLAMA,
    MINICPM,
    MISTRAL,
    MLLAMA,
    OPENELM,
    PHI,
    PHI3,
    QWEN2,
    QWEN2_VL,
    QWEN3,
    QWEN3_MOE,
    RECURRENT_GEMMA,
    SMOLVLM,
)


def find_family(config: Any) -> Family | None:
    """Goes by the config: many families share one vLLM class."""
    architectures = set(config.architectures or ())
    return next((each for each in FAMILIES if architectures & set(each.architectures)), None)
