"""Every vLLM name and signature that the source relies on. A new release fails with a list."""

import ast
import inspect
import pkgutil
import re
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from vllm.model_executor.models.mistral import MistralForCausalLM

from vllm_backend_errors import RefusalError
from vllm_backend_models.building.encoder import DefinedEncoder
from vllm_backend_models.building.model import DefinedModel
from vllm_backend_models.families import FAMILIES
from vllm_backend_plugin import compat, entry_points, patching
from vllm_backend_plugin.patches import patch_sets
from vllm_backend_plugin.patches.required.families import config_patches

ROOT = Path(__file__).parents[2]
SOURCES = [*ROOT.glob("vllm_backend_plugin/**/*.py"), *ROOT.glob("model_overrides/**/*.py")]
# Those that are reached through an object, where no import shows them.
METHODS = """
lora.layers.base_linear:BaseLinearLayerWithLoRA._apply_lora_to_output
lora.punica_wrapper.punica_base:PunicaWrapperBase._select_full_linear_output
model_executor.layers.rotary_embedding:RotaryEmbedding._compute_cos_sin_cache
model_executor.layers.rotary_embedding:Phi3LongRoPEScaledRotaryEmbedding._compute_cos_sin_cache
model_executor.model_loader.default_loader:DefaultModelLoader._prepare_weights
model_executor.models.mistral:MistralForCausalLM.maybe_remap_mistral
v1.worker.cpu.sampler:CPUSampler.get_logprobs_dims
v1.worker.cpu.logits_processors:MAX_NUM_ALLOWED_TOKEN_IDS
v1.worker.cpu.logits_processors:MAX_NUM_LOGIT_BIAS_TOKENS
v1.worker.cpu.logits_processors:MAX_NUM_STOP_TOKEN_IDS
v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner._dummy_run
v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner._dummy_sampler_run
"""
# A subclass of vLLM's has these public methods for our own use. Any other must be one of its hooks:
# were that renamed there, ours would just never run.
OWN_METHODS = {
    "HostModelRunner": {"warm_up", "own_share", "_lay_out"},
    "SpeculatingRunner": {"take_draft_token_ids"},
    "HostScheduler": {"fail_request"},
    "LinearExperts": {"missing", "stored_tensors"},
    "WindowExecutor": {"of"},
    "QuantizedMethod": {"pack", "use_packed", "loaded_weight"},
    "TiedHeadMethod": {"loaded_weight"},
    "CheckpointLoader": {"weight_files"},
    "MtpLoader": {"find", "load_head"},
    "SeparateHeadLoader": {"load_head"},
    "DiskConnector": {"save", "before_step", "add_caches", "expect_last_prefix"},
    "QuantizedConfig": {
        *("scheme_of", "table_scheme", "layer_scheme", "parts_of", "storage_of", "stored_linears"),
        *("examine", "is_packed", "translate", "translated", "for_head"),
    },
    "SmoothQuantConfig": {"to_dict"},
    "TranscriptRules": {"suppress_at_start"},
}
# The families override these too.
OWN_MODEL_METHODS = {"build_layer", "lora_outputs", "split_linears"}
# No class of vLLM's has these methods of a model, so the modules that call them are searched.
CALLERS = {
    "current_device": "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn",
    "get_mamba_state_dtype_from_config": "vllm.platforms.interface",
    "make_empty_intermediate_tensors": "vllm.v1.worker.cpu.standalone_model_runner",
}


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm":
            yield from (
                (each.asname or each.name, f"{node.module}.{each.name}") for each in node.names
            )


def test_every_name_exists():
    names = {name for file in SOURCES for _, name in imported(ast.parse(file.read_text()))}
    assert len(names) > 80
    names |= {f"vllm.{name}" for name in METHODS.split()}
    assert [name for name in sorted(names) if not exists(name)] == []


def test_every_direct_call_fits_its_signature():
    misfits, checked = [], 0
    for file in SOURCES:
        tree = ast.parse(file.read_text())
        names = {local: name for local, name in imported(tree) if exists(name)}
        for call in ast.walk(tree):
            if isinstance(call, ast.Call) and getattr(call.func, "id", None) in names:
                positional = [each for each in call.args if not isinstance(each, ast.Starred)]
                keywords = {each.arg: None for each in call.keywords if each.arg}
                whole = len(positional) + len(keywords) == len(call.args) + len(call.keywords)
                target = pkgutil.resolve_name(names[call.func.id])
                # vLLM's layers choose their class in a __new__ that takes anything.
                is_class = inspect.isclass(target) and inspect.isfunction(target.__init__)
                signature = inspect.signature(target.__init__ if is_class else target)
                bind = signature.bind if whole else signature.bind_partial
                checked += 1
                try:
                    bind(*[None] * is_class, *positional, **keywords)
                except TypeError as error:
                    misfits.append(f"{file.name}:{call.lineno}: {call.func.id}: {error}")
    assert checked > 50
    assert misfits == []


def subclasses_of_vllms():
    for file in SOURCES:
        parts = file.relative_to(ROOT).with_suffix("").parts
        name = ".".join(part for part in parts if part not in ("model_overrides", "__init__"))
        for each in vars(import_module(name)).values():
            own = inspect.isclass(each) and each.__module__ == name
            if own and any(base.__module__.startswith("vllm.") for base in each.__mro__):
                yield each


def test_every_hook_is_still_one():
    moved, classes = [], list(subclasses_of_vllms())
    assert len(classes) > 25
    for ours in classes:
        source, is_model = inspect.getsource(ours), issubclass(ours, DefinedModel)
        own = OWN_MODEL_METHODS if is_model else OWN_METHODS.get(ours.__name__, set())
        for method in vars(ours).keys() - own:
            if method in CALLERS:
                assert f".{method}(" in inspect.getsource(import_module(CALLERS[method]))
                continue
            function, theirs = getattr(ours, method, None), getattr(super(ours, ours), method, None)
            # vLLM finds some of a model's methods by their names, which no base class declares.
            if ours in (DefinedModel, DefinedEncoder):
                theirs = getattr(MistralForCausalLM, method, theirs)
            # A private method that its own class uses is no hook, unless the base has it too.
            helper = (
                method.startswith("_")
                and not theirs
                and f".{method}" in source.replace(f"super().{method}", "")
            )
            if (
                not (callable(function) and inspect.isroutine(function))
                or method.startswith("__")
                or helper
            ):
                continue
            taken = inspect.signature(function).parameters
            given = inspect.signature(theirs).parameters if theirs else {"it is gone": None}
            flexible = theirs and any(each.kind == each.VAR_KEYWORD for each in taken.values())
            if (missing := given.keys() - taken.keys() - {"args", "kwargs"}) and not flexible:
                moved.append(f"{ours.__name__}.{method}: {', '.join(missing)}")
    assert moved == []


def test_every_patch_fits():
    listed = *patch_sets(), config_patches(FAMILIES)
    assert len(listed) > 20
    misfits = []
    for patch in (patch for each in listed for patch in each.patches):
        try:
            patching.check(patch)
        except patching.PatchError as error:
            misfits.append(str(error))
    assert misfits == []


def test_vllm_is_changed_only_by_patches_and_those_are_in_one_folder():
    strays = []
    for file in SOURCES:
        tree = ast.parse(file.read_text())
        theirs = {local for local, _ in imported(tree)}
        for node in ast.walk(tree):
            called = getattr(getattr(node, "func", None), "id", "")
            # The runtime patches one loaded model. All that changes vLLM itself is in `patches`.
            folders = {"Patch": {"patches", "runtime"}, "PatchSet": {"patches"}}.get(called)
            misplaced = folders and not folders & set(file.parts) and file.name != "patching.py"
            assigns = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
            updates = getattr(node, "attr", "") in ("update", "setdefault", "pop")
            target = getattr(getattr(node, "value", None), "id", "")
            if misplaced or ((assigns or updates) and target in theirs):
                strays.append(f"{file.name}:{node.lineno}")
    assert strays == []


def test_another_release_is_named(monkeypatch):
    monkeypatch.delenv("VBP_ANY_VLLM", raising=False)
    monkeypatch.setattr(compat, "version", lambda _: "0.37.1")
    assert entry_points.detect_platform() is None
    monkeypatch.delenv("VBP_BACKEND", raising=False)
    with pytest.warns(UserWarning, match="supports vLLM"):  # some platform is active
        entry_points.register()
    monkeypatch.setenv("VBP_BACKEND", "cpu")
    with pytest.raises(RefusalError, match=r"supports vLLM 0\.35 and 0\.36, and 0\.37 is"):
        entry_points.register()


def test_the_package_asks_for_exactly_the_supported_releases():
    """When the oldest release goes, so do the shims in `compat` that name it."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (wanted,) = (each for each in map(Requirement, project["dependencies"]) if each.name == "vllm")
    allowed = [f"0.{minor}" for minor in range(100) if f"0.{minor}.0" in wanted.specifier]
    assert allowed == list(compat.VLLM_RELEASES)
    assert f"vllm=={allowed[-1]}." in (ROOT / "ci/constraints.txt").read_text()
    assert set(re.findall(r"Until (0\.\d+)", inspect.getsource(compat))) <= set(allowed[:-1])
