import os

# Before vLLM is imported. Engines run in this process, so tests can look inside them.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)

import pytest
import torch

from vllm_backend_ops.registry import select_backend


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def backend():
    """The backend under test, which VBP_BACKEND and VBP_ISA choose."""
    return select_backend()


@pytest.fixture(scope="session", autouse=True)
def vllm_cache(tmp_path_factory):
    """Keeps converted models out of the user's cache."""
    path = tmp_path_factory.mktemp("vllm-cache")
    os.environ["VLLM_CACHE_ROOT"] = str(path)
    return path
