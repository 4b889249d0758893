"""The errors of vLLM, transformers and the system that are the user's to mend: refusals too."""

import errno
import traceback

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
    "vllm._get_and_verify_max_len": "{}",
    "vllm._validate_model_runner": "{}",
    "vllm.create_server_socket": "Cannot listen at that address. Change --host or --port. {}",
    "vllm.get_config": "{}",
    "vllm.verify_max_model_len": "{}",
    "vllm.verify_with_parallel_config": "{}",
}
_SYSTEM_REMEDIES = {
    errno.ENOSPC: "Make room on that disk.",
    errno.EDQUOT: "Make room within your quota.",
    errno.EACCES: "Change its permissions, or name another place.",
    errno.EROFS: "Name a place that can be written.",
}


def as_refusal(error: BaseException) -> BaseException:
    """Returns any other error as it is, even one from a function that such a check has called."""
    if isinstance(error, OSError) and (remedy := _SYSTEM_REMEDIES.get(error.errno or 0)):
        return RefusalError(f"{error}. {remedy}")
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not (frames and isinstance(error, ValueError | OSError)):
        return error
    package = frames[-1].f_globals.get("__name__", "").partition(".")[0]
    message = _CHECKS.get(f"{package}.{frames[-1].f_code.co_name}")
    return RefusalError(message.format(" ".join(str(error).split()))) if message else error
