"""Cache keys, made from a model's contents, its settings, and the code that makes the entry."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from blake3 import blake3

from vllm_backend_plugin.weights.cache.digests import file_digest, remembered_digest

Kind = Literal["converted", "packed", "config", "tokenizer"]

_PACKAGES = "vllm_backend_ops", "vllm_backend_models", "vllm_backend_plugin"
_LIBRARIES = "vllm", "gguf"  # Their loaders and tables decide where each weight goes.
_DIGEST_BYTES = 8
ENTRY_PATTERN = "[!.]*-" + "[0-9a-f]" * 2 * _DIGEST_BYTES


@dataclass(frozen=True)
class Key:
    kind: Kind
    model: str
    """The model's name, which is for people. An entry is found under any name."""
    source: Path
    """The file that the entry is made from, or the first of several."""
    files: Sequence[Path] = ()
    """The files whose whole contents count."""
    header: str = ""
    """The digest of the source's header, where the entry depends on nothing after it."""
    settings: Any = None

    def read_contents(self) -> str:
        return _digest([sorted(map(file_digest, self.files)), self.header])

    @functools.cached_property
    def contents(self) -> str:
        return self.read_contents()

    def needs_reading(self) -> bool:
        return not all(map(remembered_digest, self.files))

    def digest(self) -> str:
        return _digest([self.kind, self.contents, self.settings, code_version()])

    @property
    def stem(self) -> str:
        """The entry's name, less its digest."""
        kind = "" if self.kind == "converted" else f"-{self.kind}"
        return f"{Path(self.model).name.lstrip('.') or 'model'}{kind}"

    def entry_name(self) -> str:
        return f"{self.stem}-{self.digest()}"


@functools.cache
def code_version() -> str:
    """Returns a digest of all our files, so that nobody has to remember to raise a version."""
    digest = blake3(" ".join(map(version, _LIBRARIES)).encode())
    for file in _own_files():
        digest.update(file.read_bytes())
    return digest.hexdigest(_DIGEST_BYTES)


def _own_files() -> list[Path]:
    *inits, kernels = (_origin(name) for name in (*_PACKAGES, "vllm_backend_ops._native"))
    files = (file for init in inits for file in sorted(init.parent.rglob("*.*")))
    kinds = ".py", ".json", ".jsonl", ".ogg", ".txt"  # Calibration's data counts too.
    return [kernels, *(file for file in files if file.suffix in kinds)]


def _origin(module: str) -> Path:
    spec = find_spec(module)
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin)


def _digest(value: Any) -> str:
    return blake3(json.dumps(value, sort_keys=True).encode()).hexdigest(_DIGEST_BYTES)
