"""Turns into refusals the errors of vLLM, transformers and the system that the user must fix."""

import dis
import errno

from vllm_backend_errors import RefusalError

_KV_CACHE = (
    "The KV cache is too small for the context. Raise --kv-cache-memory-bytes, or lower "
    "--max-model-len."
)
# Each function's refusal, in which {} is the function's own message.
_CHECKS = {
    "transformers.cached_files": "The model cannot be found. Check its path or its name. {}",
    "transformers.from_pretrained": "{}",
    "transformers.resolve_trust_remote_code": "{} That is the flag --trust-remote-code.",
    "vllm._auto_fit_max_model_len": _KV_CACHE,
    "vllm._check_enough_kv_cache_memory": _KV_CACHE + " vLLM says: {}",
    "vllm.create_server_socket": "Cannot listen at that address. Change --host or --port. {}",
    "vllm.get_config": "{}",
}
# These modules check the user's options. What they raise on purpose is a refusal.
_OPTION_CHECKS, _RAISE = ("vllm.config.", "vllm.engine.arg_utils"), dis.opmap["RAISE_VARARGS"]
_SYSTEM_REMEDIES = {
    errno.ENOSPC: "Make room on that disk.",
    errno.EDQUOT: "Make room within your quota.",
    errno.EACCES: "Change its permissions, or name another place.",
    errno.EROFS: "Name a place that can be written.",
}


def as_refusal(error: BaseException) -> BaseException:
    """Returns a refusal for an error that a known check raised itself, and any other unchanged."""
    if isinstance(error, OSError) and (remedy := _SYSTEM_REMEDIES.get(error.errno or 0)):
        return RefusalError(f"{error}. {remedy}")
    if not (error.__traceback__ and isinstance(error, ValueError | OSError)):
        return error
    trace = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    module, code = trace.tb_frame.f_globals.get("__name__", ""), trace.tb_frame.f_code
    message = _CHECKS.get(f"{module.partition('.')[0]}.{code.co_name}")
    if module.startswith(_OPTION_CHECKS) and code.co_code[trace.tb_lasti] == _RAISE:
        message = "{}"
    return RefusalError(message.format(" ".join(str(error).split()))) if message else error
