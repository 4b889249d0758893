"""Every op. Calling one runs the selected backend's kernel, without torch's dispatcher."""

# The contracts' own declarations are the only list of the ops.
# ruff: noqa: F403
import pkgutil as _pkgutil

from vllm_backend_ops import formats as _formats
from vllm_backend_ops.contracts.activation import *
from vllm_backend_ops.contracts.attention import *
from vllm_backend_ops.contracts.cache import *
from vllm_backend_ops.contracts.heads import *
from vllm_backend_ops.contracts.int8_cache import *
from vllm_backend_ops.contracts.latent import *
from vllm_backend_ops.contracts.linear import *
from vllm_backend_ops.contracts.norm import *
from vllm_backend_ops.contracts.quantize import *
from vllm_backend_ops.contracts.ranks import *
from vllm_backend_ops.contracts.recurrent import *
from vllm_backend_ops.contracts.relative import *
from vllm_backend_ops.contracts.routing import *
from vllm_backend_ops.contracts.rows import *
from vllm_backend_ops.contracts.sampling import *
from vllm_backend_ops.contracts.scans import *
from vllm_backend_ops.contracts.spans import *
from vllm_backend_ops.contracts.zero_points import *
from vllm_backend_ops.formats.experts import *
from vllm_backend_ops.op import OPS

for _format in _pkgutil.iter_modules(_formats.__path__, f"{_formats.__name__}."):
    __import__(_format.name)  # A format may declare ops of its own.
globals().update(OPS, __all__=sorted(OPS))  # mypy would take a plain `__all__` to export nothing.
