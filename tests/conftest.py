import gc
import logging
import os
from pathlib import Path

from server import LOCAL_ONLY

# Before vLLM is imported. Engines run in this process, so tests can look inside them.
os.environ.update(LOCAL_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0")

import pytest
import torch

from vllm_backend_ops.registry import select_backend

# They need the chip's package, and a process in which torch has that device.
collect_ignore = [] if os.environ.get("VBP_BACKEND") == "sim" else ["simulated_chip"]


def pytest_addoption(parser):
    parser.addoption("--support-table", type=Path, help="rewrites the first table of this page")


def pytest_configure(config):
    # A forked worker would hang if it collected the process groups of an engine that has ended.
    os.register_at_fork(after_in_child=gc.freeze)
    gc.disable()  # Importing the tests makes a million objects and little garbage.
    if page := config.getoption("support_table"):
        from support.table import SupportTable

        config.pluginmanager.register(SupportTable(page))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """vLLM collects seven times in an engine's life, which would take most of a tiny model's test.

    So those calls do nothing here. A test that needs one imports `collect` from `gc` by name.
    """
    gc.enable()
    gc.collect()
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("collect", "freeze", "unfreeze"):
            patch.setattr(gc, name, lambda *_: 0)
        yield


@pytest.fixture(scope="session", autouse=True)
def backend():
    """The backend under test, which VBP_BACKEND and VBP_ISA choose."""
    return select_backend()


@pytest.fixture(scope="session", autouse=True)
def vllm_cache(tmp_path_factory):
    """Apart from the user's."""
    path = tmp_path_factory.mktemp("vllm")
    os.environ["VLLM_CACHE_ROOT"] = str(path)
    return path


@pytest.fixture(scope="session")
def vllm_logging():
    """Left to the first engine, it would drop a test's handler, and keep that test's stream."""
    from vllm.config.logging import LoggingConfig
    from vllm.logger import configure_logging_if_needed

    configure_logging_if_needed(LoggingConfig())


@pytest.fixture
def plugin_log(vllm_logging, caplog):
    """vLLM's loggers, and so ours, do not reach the root logger that caplog listens to."""
    loggers = [logging.getLogger(f"vllm.vllm_backend_{part}") for part in ("models", "plugin")]
    for logger in loggers:
        logger.addHandler(caplog.handler)
    yield caplog
    for logger in loggers:
        logger.removeHandler(caplog.handler)


@pytest.fixture(scope="module")
def cpu_backend():
    """For what only the C++ kernels promise, whichever backend is under test."""
    yield select_backend("cpu")
    select_backend()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
