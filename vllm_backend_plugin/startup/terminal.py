"""Keeps the terminal quiet: a refusal is one message, and nothing warns about a GPU's matters."""

import logging
import resource
import sys
import threading
import traceback
import warnings
from functools import cache
from types import TracebackType

from vllm.exceptions import VLLMValidationError

from vllm_backend_plugin.system.errors import is_shown_briefly, report_to_parent, start_is_refused
from vllm_backend_plugin.system.foreign_checks import as_refusal

_NO_TRITON_KERNELS = ("Failed to import Triton kernels",)
# How the messages begin that mean nothing on this platform, by their logger.
_IRRELEVANT = {
    "torch._library.triton": ("Triton not available",),
    "torch.utils.cpp_extension": ("No CUDA runtime is found",),
    "torch.utils.flop_counter": ("triton not found",),
    "vllm.config.compilation": ("Enabled custom fusions",),
    "vllm.config.kernel": ("Final IR op priority",),
    "vllm.config.vllm": (
        "Inductor compilation was disabled",
        "Enforce eager set",
        "max_num_scheduled_tokens is set to",  # Short steps are our default, on purpose.
    ),
    "vllm.distributed.pp_transport": ("PP transport",),
    "vllm.model_executor.layers.fused_moe.config": _NO_TRITON_KERNELS,
    "vllm.model_executor.layers.fused_moe.oracle.mxfp4": _NO_TRITON_KERNELS,
    "vllm.model_executor.model_loader": ("Registered model loader",),
    # The worker's summary says which forward runs. These tell only how vLLM has built the model.
    "vllm.model_executor.model_loader.utils": ("Backends selected",),
    "vllm.model_executor.models.transformers.base": ("Using Transformers", "Fused: ", "Found: "),
    "vllm.multimodal.media.audio": ("torchcodec unavailable",),  # We install the other readers.
    "vllm.triton_utils.importing": ("Triton is installed but", "Triton not installed"),
    "vllm.utils.numa_utils": ("Automatic NUMA binding unavailable",),
    "vllm.utils.torch_utils": ("Reducing Torch threads",),  # The worker takes them back.
}
_OUR_SCHEDULER = "Using custom scheduler class vllm_backend_plugin."
# What a child logs as an exception ends its start, by the logger.
_FAILED_STARTS = {
    "vllm.v1.engine.core": ("EngineCore failed to start.",),
    "vllm.v1.executor.multiproc_executor": (
        "WorkerProc failed to start.",
        "WorkerProc hit an exception.",
    ),
}
# An exception that passes through one of these functions has ended a start.
_STARTUP_FUNCTIONS = {
    ("vllm.entrypoints.cli.serve", "cmd"),
    ("vllm.entrypoints.llm", "__init__"),
    ("vllm.plugins", "load_general_plugins"),
}
_AMPLE_OPEN_FILES = 8192


@cache
def drop_irrelevant_messages() -> None:
    irrelevant = dict(_IRRELEVANT)
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= _AMPLE_OPEN_FILES:
        irrelevant["vllm.utils.system_utils"] = ("Found ulimit",)
    for name in irrelevant:
        logging.getLogger(name).addFilter(
            lambda record: not str(record.msg).startswith(irrelevant[record.name])
        )
    logging.getLogger("vllm.model_executor.models.utils").addFilter(_filter_cast_warnings)
    logging.getLogger("vllm.renderers.base").addFilter(_filter_refused_warmup)
    logging.getLogger("vllm.v1.engine.core_client").addFilter(_filter_shutdown_error)
    logging.getLogger("vllm.config.scheduler").addFilter(
        lambda record: not record.getMessage().startswith(_OUR_SCHEDULER)
    )
    # Pipeline stages send each other bytes, and never write to them.
    warnings.filterwarnings("ignore", "The given buffer is not writable", module="vllm.distributed")


def _filter_cast_warnings(record: logging.LogRecord) -> bool:
    """Drops vLLM's warning for each cast float tensor, since it has logged the cast once."""
    if not str(record.msg).startswith("Attempted to load weight"):
        return True
    _, *dtypes = record.args or ()
    return not all(getattr(dtype, "is_floating_point", False) for dtype in dtypes)


def _filter_refused_warmup(record: logging.LogRecord) -> bool:
    """Drops the traceback of a template that refuses a trial chat, since vLLM has logged why."""
    error = record.exc_info[1] if record.exc_info else None
    return record.msg != "Chat template warmup failed" or not isinstance(error, VLLMValidationError)


def _filter_shutdown_error(record: logging.LogRecord) -> bool:
    """Drops the error that vLLM logs as a script ends, on missing the engine that it stopped."""
    return threading.main_thread().is_alive() or "exited unexpectedly" not in str(record.msg)


@cache
def shorten_refusals() -> None:
    """Takes the traceback off a refusal that nobody catches, unless vLLM logs at DEBUG."""
    for name in _FAILED_STARTS:
        logging.getLogger(name).addFilter(_report_failed_start)
    logging.getLogger("vllm.v1.engine.core").addFilter(_filter_refused_calls)
    usual_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        frames = (frame for frame, _ in traceback.walk_tb(trace))
        starting = any(
            (f.f_globals.get("__name__"), f.f_code.co_name) in _STARTUP_FUNCTIONS for f in frames
        )
        if starting and isinstance(error, KeyboardInterrupt):
            print("Interrupted before the engine had started.", file=sys.stderr)
        elif is_shown_briefly(cause := as_refusal(error) if starting else error):
            print(f"error: {cause}", file=sys.stderr)
        else:
            usual_hook(kind, error, trace)

    sys.excepthook = hook


def _filter_refused_calls(record: logging.LogRecord) -> bool:
    """Drops the traceback of a call that the engine has refused, since the caller is told why."""
    error = record.exc_info[1] if record.exc_info else None
    return not (str(record.msg).startswith("Invocation of") and is_shown_briefly(error))


def _report_failed_start(record: logging.LogRecord) -> bool:
    """Passes a child's start-up error to its parent. vLLM only logs it, so this is a filter."""
    error = record.exc_info[1] if record.exc_info else None
    if error and record.msg in _FAILED_STARTS[record.name]:
        report_to_parent(as_refusal(error))
    return not start_is_refused()
