"""Settings of the process, which must be made while vLLM is still being imported."""

import os
import sys
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path


def set_process_defaults() -> None:
    # A forked engine skips a second import, and does not run the user's script again. vLLM's
    # command line would choose spawn.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    Finalize(None, _remove_unused_compiler_cache, exitpriority=-1)  # A fork would skip atexit.


def _remove_unused_compiler_cache() -> None:
    """Importing torch's compiler makes a folder in $TMPDIR. Only an empty one is removed."""
    folder = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", ""))
    if folder.name.startswith("torchinductor_"):
        with suppress(OSError):
            folder.rmdir()


def is_vllm_serve() -> bool:
    """Tells whether this is `vllm serve`. Only then is the whole process ours to tune."""
    return "vllm.entrypoints.cli.main" in sys.modules and sys.argv[1:2] == ["serve"]
