"""Finds the GGUF file that a user means by a path, a folder or `owner/repo:Q4_K_M`."""

import re
from collections.abc import Iterable
from contextlib import suppress
from json import JSONDecodeError
from pathlib import Path, PurePath
from typing import Any

from httpx2 import HTTPError
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from vllm.logger import init_logger
from vllm.transformers_utils.repo_utils import hf_api

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.naming import (
    has_gguf_suffix,
    is_gguf,
    model_name,
    parts_of,
    split_tag,
)
from vllm_backend_models.gguf.reading import refusing_unreadable

logger = init_logger(f"vllm.{__name__}")

_OTHER_WEIGHTS = "*.safetensors", "*.bin", "*.pt"
_SIDE_FILE = re.compile(r"imatrix|(mtp|eagle3|dflash|dspark)-")
"""As in llama.cpp, these mark the drafters and the importance matrices that lie beside a model."""
_GGUF_REPO = re.compile(r"\w[\w.-]*/[\w.-]*gguf[\w.-]*", re.IGNORECASE)
_DEFAULT_TAGS = "Q4_K_M", "Q8_0"
_BITS = re.compile(r"(?:^|[-._])(?:B?F|[IT]?Q|MXFP)(\d+)(?:_\w+)?$", re.IGNORECASE)
_HUB_ERRORS = HTTPError, OSError, JSONDecodeError  # A proxy may answer with a page.


class NotDownloadedError(RefusalError):
    pass


def names_gguf(model: str) -> bool:
    path = Path(model)
    with refusing_unreadable(model):
        if not path.is_dir():
            return bool(split_tag(model)) or is_gguf(path)
        has_others = any(any(path.glob(pattern)) for pattern in _OTHER_WEIGHTS)
        return not has_others and any(map(has_gguf_suffix, path.glob("*")))


def with_default_tag(model: str, **hub_options: Any) -> str:
    """Names the file that llama.cpp would take, if `model` is a repository of GGUF files alone."""
    # Only a name that says so is looked up, or every start would wait for the hub.
    if not _GGUF_REPO.fullmatch(model) or names_gguf(model) or Path(model).exists():
        return model
    from vllm_backend_plugin.weights.sources.gguf import download as hub

    try:
        files = hub.list_files(model, hub_options)
    except (*_HUB_ERRORS, HFValidationError):
        snapshot = _cached_snapshot(model, hub_options)
        files = _files_under(snapshot) if snapshot else []
    if any(file.match(pattern) for file in files for pattern in _OTHER_WEIGHTS):
        return model
    candidates = (_matching(files, tag) for tag in _DEFAULT_TAGS)
    if found := next(filter(None, candidates), []) or _only(_matching(files, None)):
        return f"{model}:{min(map(model_name, found))}"
    return f"{model}:{_DEFAULT_TAGS[0]}"  # Its refusal says what there is, or what went wrong.


def _only(files: list[PurePath]) -> list[PurePath]:
    return files if len(files) == 1 else []


def find_gguf(
    model: str, download: bool = True, projector: str | bool = False, **hub_options: Any
) -> Path | None:
    """Returns a model's GGUF file, or None if it is not GGUF. `hub_options` go to the download.

    A repository's `projector` is downloaded too: the file of that name, or if True the best one.
    """
    if not names_gguf(model):
        return None
    if tagged := split_tag(model):
        place, tag = tagged
        if not Path(place).is_dir():
            return _from_hub(place, tag, download, projector, hub_options)
        return place / Path(_choose(place, _files_under(Path(place)), tag))
    if (path := Path(model)).is_dir():
        return path / _choose(model, (PurePath(file.name) for file in path.iterdir()))
    return path


def folders_of(model: str, path: Path) -> list[Path]:
    """Lists the folders from that of `path` up to the folder or repository that `model` names."""
    tagged, folders = split_tag(model), list(path.absolute().parents)
    top = Path(tagged[0]).absolute() if tagged else None
    ends = (i for i, x in enumerate(folders) if x == top or x.parent.name == "snapshots")
    return folders[: next(ends, 0) + 1]


def projectors_beside(model: Path, folders: list[Path]) -> list[Path]:
    files = (file for folder in folders for file in folder.glob("*"))
    return list(map(Path, _projectors(files, model)))


def models_beside(file: Path) -> list[PurePath]:
    return _matching(file.parent.glob("*"), None)


def _is_projector(file: PurePath) -> bool:
    return "mmproj" in file.name.lower()


def _projectors(files: Iterable[PurePath], model: PurePath) -> list[PurePath]:
    """Ranks them as llama.cpp does: the nearest folder first, and then the nearest bit width."""

    def bits(file: PurePath) -> int:
        return int(match[1]) if (match := _BITS.search(model_name(file))) else 0

    found = (x for x in files if _is_visible_gguf(x) and _is_projector(x))
    return sorted(
        (file for file in found if file.parent in model.parents),
        key=lambda file: (-len(file.parts), abs(bits(file) - bits(model)), file),
    )


def _is_visible_gguf(file: PurePath) -> bool:
    return has_gguf_suffix(file) and file.name[0] != "."


def _from_hub(
    repo: str, tag: str, download: bool, projector: str | bool, options: dict[str, Any]
) -> Path:
    try:
        return _from_hub_listing(repo, tag, download, projector, options)
    except HFValidationError:
        raise RefusalError(f"{repo} is no folder, and no name on the hub. Check it.") from None
    except _HUB_ERRORS as error:
        if snapshot := _cached_snapshot(repo, options):
            with suppress(RefusalError):  # What was downloaded is another of its models.
                return snapshot / _choose(repo, _files_under(snapshot), tag)
        raise RefusalError(
            f"{repo}:{tag} has not been downloaded, and {_hub_fault(error)}"
        ) from None


def _from_hub_listing(
    repo: str, tag: str, download: bool, projector: str | bool, options: dict[str, Any]
) -> Path:
    # The gguf package takes a while to import, which other starts should not pay for.
    from vllm_backend_plugin.weights.sources.gguf import download as hub

    files = hub.list_files(repo, options)
    parts = parts_of(_choose(repo, files, tag))
    if missing := [part for part in parts if part not in files]:
        raise RefusalError(f"{repo} lacks {missing[0]}. Serve another of its models.")
    if not hub.is_downloaded(repo, parts, options):
        hub.check_headers(repo, parts, options)
        if not download:
            raise NotDownloadedError(f"Only the header of {repo}/{parts[0]} has been checked.")
    local = {} if download else {"local_files_only": True}
    path = hub.download_parts(repo, parts, options | local)[0]
    if isinstance(projector, str):
        if (named := PurePath(projector)) in files and not Path(named).exists():
            _download_projector(repo, named, path, download, options)
    elif projector and (found := _projectors(files, parts[0])):
        try:
            _download_projector(repo, found[0], path, download, options)
        except NotDownloadedError:
            raise
        except RefusalError as error:
            logger.warning("%s Until then, the model takes no images.", error)
    return path


def _download_projector(
    repo: str, file: PurePath, model: Path, download: bool, options: dict[str, Any]
) -> None:
    from vllm_backend_plugin.weights.sources.gguf import download as hub

    if hub.is_downloaded(repo, [file], options):
        return
    try:
        hub.check_projector(repo, file, model, options)
        if not download:
            raise NotDownloadedError(f"Only the header of {repo}/{file} has been checked.")
        hub.download_parts(repo, [file], options)
    except _HUB_ERRORS as error:
        fault = _hub_fault(error)
        raise RefusalError(f"{repo}/{file} has not been downloaded, and {fault}") from None


def _cached_snapshot(repo: str, options: dict[str, Any]) -> Path | None:
    try:
        return Path(
            hf_api().snapshot_download(repo, local_files_only=True, ignore_patterns="*", **options)
        )
    except OSError:
        return None


def _hub_fault(error: Exception) -> str:
    """Says why a download failed, and what to do."""
    if isinstance(error, HfHubHTTPError):
        if (status := error.response.status_code) in (401, 403, 404):
            return f"the hub answers {status}. Check the name, --revision and HF_TOKEN."
        return f"the hub answers {status}. Try again later."
    if isinstance(error, HTTPError | ConnectionError | LocalEntryNotFoundError | JSONDecodeError):
        return "the hub is out of reach. Start once online."
    return f"downloading it failed: {error}. Check the hub's cache folder, and try again."


def _files_under(folder: Path) -> list[PurePath]:
    return [file.relative_to(folder) for file in folder.rglob("*")]


def _matching(files: Iterable[PurePath], tag: str | None) -> list[PurePath]:
    """Lists the models whose names end in `tag`, without the files that accompany a model."""
    # Of one model's files, the last here is kept: the whole one, or else the first part.
    models = {
        (file.parent, model_name(file)): file
        for file in sorted(files, key=lambda file: (len(parts_of(file)), file), reverse=True)
        if _is_visible_gguf(file) and not _is_projector(file)
    }
    ending = re.compile(rf"(^|[-._]){re.escape(tag or '')}(\.gguf)?$", re.IGNORECASE)
    named = [x for x in models.values() if not tag or ending.search(f"{model_name(x)}.gguf")]
    if whole_name := [x for x in named if tag in (model_name(x), x.name)]:
        return whole_name
    # Such a word may lie inside a model's own name, as in model-imatrix-Q4_K_M.
    named = [x for x in named if not _SIDE_FILE.match(x.name)]
    return [x for x in named if not _SIDE_FILE.search(x.name)] or named


def _choose(place: str, files: Iterable[PurePath], tag: str | None = None) -> PurePath:
    """Picks the one model whose name ends in `tag`."""
    files = list(files)
    if len(named := _matching(files, tag)) == 1:
        return named[0]
    listed = ", ".join(sorted(map(model_name, named or _matching(files, None)))) or "none"
    raise RefusalError(
        f"{place} has {len(named) or 'no'} GGUF models{f' for {tag}' if tag else ''}. Put the end "
        f"of one's name after a colon, as in :Q4_K_M. It has {listed}."
    )
