"""Downloads a GGUF model from the hub, once its header has shown that it is of use."""

import sys
from collections.abc import Iterator
from io import BufferedReader, RawIOBase
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import hf_hub_url
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status
from vllm.transformers_utils.repo_utils import hf_api

from vllm_backend_models.gguf.header import parse_header
from vllm_backend_models.gguf.model import GgufModel, open_model
from vllm_backend_plugin.weights.sources.gguf.architectures import architecture_of
from vllm_backend_plugin.weights.sources.gguf.projectors import require_fit

_TIMEOUT_SECONDS, _LISTING_SECONDS = 60, 10


def list_files(repo: str, options: dict[str, Any]) -> list[PurePath]:
    """Lists a repo's files with no retries, so that a cached model starts promptly when offline."""
    revision, token = options["revision"], options["token"]
    info = hf_api().model_info(repo, revision=revision, token=token, timeout=_LISTING_SECONDS)
    return [PurePath(each.rfilename) for each in info.siblings or ()]


def is_downloaded(repo: str, parts: list[PurePath], options: dict[str, Any]) -> bool:
    try:
        download_parts(repo, parts, options | {"local_files_only": True})
    except LocalEntryNotFoundError:
        return False
    return True


def download_parts(repo: str, parts: list[PurePath], options: dict[str, Any]) -> list[Path]:
    return [Path(hf_api().hf_hub_download(repo, str(part), **options)) for part in parts]


def check_headers(repo: str, parts: list[PurePath], options: dict[str, Any]) -> None:
    """Refuses an unsupported tensor type or architecture from each part's first megabytes."""
    architecture_of(_remote_file(repo, parts[0], options))
    for part in parts[1:]:
        _remote_file(repo, part, options)


def check_projector(repo: str, file: PurePath, model: Path, options: dict[str, Any]) -> None:
    """Refuses a projector that is of no use to the `model`, from its header."""
    require_fit(_remote_file(repo, file, options), open_model(model))


def _remote_file(repo: str, file: PurePath, options: dict[str, Any]) -> GgufModel:
    url = hf_hub_url(repo, str(file), revision=options["revision"], endpoint=hf_api().endpoint)
    size = hf_api().get_hf_file_metadata(url=url, token=options["token"]).size or sys.maxsize
    headers, path = build_hf_headers(token=options["token"]), Path(repo, file)
    with get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
    ) as response:
        hf_raise_for_status(response)
        header = parse_header(BufferedReader(_HttpFile(response.iter_bytes())), path, size)
    return GgufModel((path,), header.metadata, {each.name: each for each in header.tensors})


class _HttpFile(RawIOBase):
    """A streamed HTTP response as a file, which downloads only as much as is read."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._rest or next(self._chunks, b"")
        taken, self._rest = chunk[: len(buffer)], chunk[len(buffer) :]
        buffer[: len(taken)] = taken
        return len(taken)
