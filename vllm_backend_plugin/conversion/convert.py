"""The whole conversion. Its engines must run in this process: VLLM_ENABLE_V1_MULTIPROCESSING=0."""

import json
import math
import shutil
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from vllm import LLM
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.base_loader import get_bound_model_loader
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

from vllm_backend_errors import RefusalError
from vllm_backend_models.bind import held_tower
from vllm_backend_models.families.gpt_oss.mxfp4 import is_mxfp4
from vllm_backend_models.towers import Tower
from vllm_backend_plugin.conversion import head_trial, kept_float, samples, tower_trial, weights
from vllm_backend_plugin.conversion.calibration import calibrate
from vllm_backend_plugin.conversion.evaluation import scoring
from vllm_backend_plugin.conversion.evaluation.texts import Text
from vllm_backend_plugin.conversion.heads import mtp_tensors
from vllm_backend_plugin.conversion.recipe import Recipe
from vllm_backend_plugin.conversion.report import STORED_PREFIX, Accuracy
from vllm_backend_plugin.conversion.shards import write_shards
from vllm_backend_plugin.conversion.source import Source
from vllm_backend_plugin.conversion.transform import InputTransform
from vllm_backend_plugin.system.own_files import index_metadata
from vllm_backend_plugin.system.sizes import in_mib
from vllm_backend_plugin.weights.loader import UnloadableTensorError
from vllm_backend_plugin.weights.plan import LoadPlan
from vllm_backend_plugin.weights.schemes.detection import SIDE_FILE
from vllm_backend_plugin.weights.schemes.smoothquant import SmoothQuantConfig
from vllm_backend_plugin.weights.sources.sentence_transformers.files import SideFiles

# The tokenizer, the chat template, any remote code and the licence.
_COPIED_FILES = (
    "*.json",
    "*.txt",
    "*.model",
    "*.model.v*",
    "*.tiktoken",
    "*.jinja",
    "*.py",
    "LICENSE*",
)


def convert(
    source: Source, folder: Path, recipe: Recipe, text: Text | None = None, standalone: bool = False
) -> scoring.AnyComparison:
    """Fills `folder` with a checkpoint, and measures that on held-out text.

    It is loaded as it will be served: on its own if `standalone`, else with the source's config.
    """
    with float_engine(source, folder) as llm:
        # This comes first, so that a full $TMPDIR is found before the long work.
        held_out = samples.held_out_windows(llm.model_config)
        # A first token has huge activations, and its error would decide the mean of so few.
        reference = scoring.reference_of(llm, held_out, skip=1)
        settings = write_checkpoint(llm, folder, recipe, text)
    if source.dtype != "auto":
        _update_config(folder, dtype=source.dtype, torch_dtype=source.dtype)
    served = (
        Source(str(folder), trust_remote_code=source.trust_remote_code) if standalone else source
    )
    plan = LoadPlan(quantized=True, conversion=folder, scratch_folder=folder)
    options = _engine_arguments(served, settings, plan)
    with reference:
        comparison = _measure(reference, options)
    field, value = Accuracy.of(comparison)
    if not math.isfinite(value):
        form = f"int{recipe.bits}" if reference.is_finite else "float"
        raise RefusalError(
            f"In {form}, {source.model} gives scores that are not finite. Check that it answers "
            "sensibly without --quantization; if it is float16, try --dtype bfloat16."
        )
    _update_config(folder, quantization_config=settings | {STORED_PREFIX + field: value})
    return comparison


def float_engine(source: Source, folder: Path) -> Any:
    """Returns the context of an engine that keeps its weights in a working file in `folder`."""
    require_float(source)
    # With every layer left in float, vLLM still shows which ones it lets us quantize.
    settings = SmoothQuantConfig(float_modules=["*"]).to_dict()
    plan = LoadPlan(quantized=True, load_format=source.load_format, scratch_folder=folder)
    return scoring.local_engine(samples.WINDOW, **_engine_arguments(source, settings, plan))


def write_checkpoint(
    llm: LLM, folder: Path, recipe: Recipe, text: Text | None = None
) -> dict[str, Any]:
    """Calibrates and quantizes the model into `folder`, and returns its `quantization_config`."""
    model = scoring.model_of(llm)
    # vllm-mlu's layout cannot say that a layer is float.
    sensitive = [] if recipe.mlu_layout else kept_float.sensitive_linears(model)
    recipe = replace(recipe, keep_float=(*recipe.keep_float, *sensitive))
    tower = held_tower(model, llm.model_config) if recipe.quantizes_towers else None
    asked, loader = recipe, get_bound_model_loader(model)
    recipe, layers = _choose_layers(model, llm.model_config, asked, tower)

    origin = loader.weight_files(llm.model_config.model, llm.model_config.revision)[0].parent
    companions = _files_to_copy(origin)
    windows = samples.calibration_windows(llm.model_config, recipe, text)
    _require_room(folder, layers, recipe, sum(map(len, windows)))
    transforms: dict[str, InputTransform] = {}
    if tower and tower.modality == "image":
        transforms = tower_trial.fit(llm, tower, layers, recipe, folder)
        if not transforms:
            recipe, layers = _choose_layers(model, llm.model_config, asked, None)
    others = {name: layer for name, layer in layers.items() if name not in transforms}
    transforms |= calibrate(llm, others, windows, recipe, folder)
    heads = {name: layer for name, layer in layers.items() if weights.is_table(layer)}
    if not (int4_head := head_trial.passes(llm, heads, transforms)):
        transforms |= {name: replace(transforms[name], inputs=None) for name in heads}
    with set_current_vllm_config(llm.llm_engine.vllm_config), torch.no_grad():
        checkpoint = loader.get_all_weights(llm.model_config, model)
        tensors = weights.quantized_tensors(model, checkpoint, layers, transforms)
        if not recipe.mlu_layout and llm.model_config.runner_type == "generate":
            tensors = chain(tensors, mtp_tensors(model, llm.llm_engine.vllm_config, recipe.ranks))
        unwanted = (".rotation_block",) if recipe.mlu_layout else ()
        wanted = (pair for pair in tensors if not pair[0].endswith(unwanted))
        write_shards(wanted, folder, index_metadata(companions, origin))

    for file in companions:
        (copy := folder / file.relative_to(origin)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    settings = recipe.config(weights.has_embedding(layers), int4_head).to_dict()
    _update_config(folder, quantization_config=settings)
    if recipe.mlu_layout:
        (folder / SIDE_FILE).write_text(json.dumps(settings, indent=2) + "\n")
    return settings


def _choose_layers(
    model: Any, config: Any, recipe: Recipe, tower: Tower | None
) -> tuple[Recipe, dict[str, Any]]:
    """Returns the recipe with its exceptions filled in, and the layers that it quantizes."""
    encoders = kept_float.encoders(model, config, but=tower.path if tower else None)
    if encoders and recipe.mlu_layout:
        raise RefusalError(
            "--layout mlu cannot say that this model's encoder is float. Leave it out."
        )
    recipe = replace(recipe, keep_float=(*recipe.keep_float, *encoders))
    if tower and recipe.bits == 4:
        recipe = replace(recipe, keep_int8=(*recipe.keep_int8, f"{tower.path}.*"))
    layers = weights.layers_to_quantize(model, recipe)
    has_head = config.runner_type != "pooling"
    if has_head and (tied_table := weights.tied_table(model, layers, recipe)):
        heads = {name: each for name, each in layers.items() if weights.is_table(each)}
        if heads and not weights.layers_in_4_bits(heads, recipe):  # The table goes by this name.
            recipe = replace(recipe, keep_int8=(*recipe.keep_int8, "lm_head"))
        layers = {name: each for name, each in layers.items() if name not in heads}
        layers |= tied_table
    return recipe, layers


def _require_room(folder: Path, layers: dict[str, Any], recipe: Recipe, tokens: int) -> None:
    needed = sum(layer.weight.numel() for layer in layers.values()) * recipe.bits // 8
    # Calibration keeps a dense linear's inputs, and an int8 copy. An expert's inputs are unknown.
    names = weights.layers_in_4_bits(layers, recipe)
    dense = [layers[name] for name in names if not weights.is_expert(name)]
    needed = max(needed, sum(each.weight.numel() for each in dense if not weights.is_table(each)))
    needed += 2 * tokens * sum(each.weight.shape[1] for each in dense)
    if shutil.disk_usage(folder).free < needed:
        cause = f"Quantizing to int{recipe.bits} needs over {in_mib(needed)} more. Make room in"
        raise RefusalError(f"{cause} {folder.parent}.")


def _measure(reference: Any, options: dict[str, Any]) -> scoring.AnyComparison:
    try:
        with scoring.local_engine(samples.WINDOW, **options) as llm:
            return reference.measure(llm, "Measuring")
    except UnloadableTensorError as error:
        if isinstance(error.__cause__, ValueError):  # Our own check of its values has failed.
            raise
        raise RefusalError(weights.cannot_follow(error.name)) from None
    except AttributeError as error:
        if error.name != "weight" or not isinstance(error.obj, LinearBase):
            raise
        raise RefusalError(
            f"vLLM's code for this model reads the float weight of {error.obj.prefix}. Leave that "
            "and its like in float, with `vllm-backend quantize --keep-float`."
        ) from None


def require_float(source: Source) -> None:
    model, revision = source.model, source.revision
    has = partial(file_or_path_exists, model, revision=revision)
    config = get_hf_file_to_dict("config.json", model, revision) if has("config.json") else {}
    quantized = config.get("quantization_config") or config.get("compression_config")
    if has(SIDE_FILE) or (quantized and not is_mxfp4(config)):
        raise RefusalError(f"{model} is quantized already. Start from its float checkpoint.")


def _engine_arguments(source: Source, settings: dict[str, Any], plan: LoadPlan) -> dict[str, Any]:
    overrides = source.hf_overrides | {"quantization_config": settings}
    return asdict(source) | {"hf_overrides": overrides} | plan.engine_arguments()


def _files_to_copy(origin: Path) -> set[Path]:
    files = [file for pattern in _COPIED_FILES for file in origin.glob(pattern)]
    # These are sentence-transformers' pooling and layers. The transformer's folder is the model's.
    for folder in {origin / module.path for module in SideFiles(str(origin)).modules()} - {origin}:
        files += folder.glob("*")
    files = [file for file in files if file.is_file()]
    return {file for file in files if not file.name.endswith((".index.json", "params.json"))}


def _update_config(folder: Path, **changes: Any) -> None:
    file = folder / "config.json"
    config = json.loads(file.read_bytes()) if file.exists() else {}
    file.write_text(json.dumps(config | changes, indent=2) + "\n")
