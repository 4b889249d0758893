"""Reads the files that sentence-transformers keeps beside a model, in a folder or on the hub."""

import io
import json
import pickle
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_bytes

from vllm_backend_errors import RefusalError

MODULES = "modules.json"
IGNORE = "ignore_sentence_transformers"
"""The key of --hf-overrides that leaves these files to vLLM, which reads only some of them."""


@dataclass(frozen=True)
class Module:
    """An entry of modules.json."""

    type: str
    path: str

    @property
    def kind(self) -> str:
        """The module's class name. A class from another library keeps its full path."""
        own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if own else self.type

    def file(self, name: str) -> str:
        return str(PurePosixPath(self.path, name))


@dataclass(frozen=True)
class SideFiles:
    model: str
    revision: str | None = None

    def has(self, name: str) -> bool:
        return file_or_path_exists(self.model, name, self.revision)

    def can_read(self, name: str) -> bool:
        """Tells whether the file can be read. Unlike `has`, it never raises for a missing model."""
        with suppress(ValueError, OSError):
            return bool(self._bytes(name))
        return False

    def modules(self) -> list[Module]:
        """Returns the modules in the order in which they run. A plain checkpoint has none."""
        if not self.has(MODULES):
            return []
        try:
            modules = [Module(each["type"], each["path"]) for each in self._json(MODULES)]
            paths = [PurePosixPath(each.path) for each in modules if each.kind]
        except (AttributeError, KeyError, TypeError):
            raise self.damaged(MODULES, "must list modules, each with a type and a path") from None
        if any(path.is_absolute() or ".." in path.parts for path in paths):
            raise self.damaged(MODULES, "has a path that leaves the model's folder")
        return modules

    def settings(self, name: str, required: bool = False) -> "Settings":
        values = self._json(name) if required or self.has(name) else {}
        if not isinstance(values, dict):
            raise self.damaged(name, "must hold a JSON object")
        return Settings(self, name, values)

    def weights(self, module: Module) -> dict[str, Tensor]:
        name, older = module.file("model.safetensors"), module.file("pytorch_model.bin")
        try:
            if self.has(name) or not self.has(older):
                return load(self._bytes(name))
            name = older
            return torch.load(io.BytesIO(self._bytes(name)), map_location="cpu", weights_only=True)
        except (SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError):
            raise self.damaged(name, "is cut short or damaged") from None

    def damaged(self, name: str, fault: str) -> RefusalError:
        return RefusalError(f"{self.model}/{name} {fault}. Correct it, or download it again.")

    def unsupported(self, name: str, what: str) -> RefusalError:
        return RefusalError(
            f"{self.model}/{name} asks for {what}, which vllm-backend-plugin does not support. "
            "Serve another model, or, for answers that may differ from sentence-transformers', "
            f"""put this key in its config.json or in --hf-overrides '{{"{IGNORE}": true}}'."""
        )

    def _json(self, name: str) -> Any:
        data = self._bytes(name)
        try:
            return json.loads(data.decode())
        except ValueError as error:
            raise self.damaged(name, f"is not valid JSON in UTF-8 ({error})") from None

    def _bytes(self, name: str) -> bytes:
        if (data := get_hf_file_bytes(name, self.model, self.revision)) is None:
            raise self.damaged(name, "is missing")
        return data


@dataclass(frozen=True)
class Settings:
    """A JSON object in one of the files. Its methods refuse a bad value by its file and key."""

    files: SideFiles
    file: str
    values: dict[str, Any]

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """Returns a value of this `kind`. A null counts as absent, and an int must be positive."""
        if (value := self.values.get(key)) is None:
            return default
        if type(value) is not kind or (type(value) is int and value < 1):
            raise self.bad(key)
        return value

    def size(self, key: str) -> int:
        if (value := self.get(key, int)) is None:
            raise self.files.damaged(self.file, f"lacks {key}")
        return value

    def section(self, *spellings: str) -> "Settings":
        values: dict[str, Any] = next(filter(None, (self.get(key, dict) for key in spellings)), {})
        return Settings(self.files, self.file, values)

    def require(self, key: str, *allowed: Any) -> None:
        if self.values.get(key) not in (None, *allowed):
            raise self.unsupported(key)

    def require_only(self, *keys: str) -> None:
        """Refuses any other key that is set, since a later release may act on it."""
        for key in sorted(self.values.keys() - keys):
            self.require(key, {})

    def bad(self, key: str) -> RefusalError:
        return self.files.damaged(self.file, f"cannot have {self._quote(key)}")

    def unsupported(self, key: str) -> RefusalError:
        return self.files.unsupported(self.file, self._quote(key))

    def _quote(self, key: str) -> str:
        return f'"{key}": {json.dumps(self.values[key])}'
