"""The float model that a conversion starts from."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from vllm.config import VllmConfig

from vllm_backend_errors import RefusalError


@dataclass(frozen=True)
class Source:
    """The `vllm.LLM` arguments that load the float model."""

    model: str
    revision: str | None = None
    code_revision: str | None = None
    tokenizer: str | None = None
    tokenizer_mode: str = "auto"
    tokenizer_revision: str | None = None
    trust_remote_code: bool = False
    dtype: str = "auto"
    max_model_len: int | None = None
    """Set only where it changes the maths, as it does by choosing LongRoPE's factors."""
    runner: str = "auto"
    convert: str = "auto"
    model_impl: str = "auto"
    hf_config_path: str | None = None
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    config_format: str = "auto"
    load_format: str = "auto"
    download_dir: str | None = None

    @classmethod
    def of(cls, config: VllmConfig) -> Self:
        model, load = config.model_config, config.load_config
        if callable(model.hf_overrides):
            raise RefusalError("--quantization smoothquant needs hf_overrides as a dictionary.")
        rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
        own = {
            "dtype": str(model.dtype).removeprefix("torch."),
            "max_model_len": model.max_model_len if rope.get("rope_type") == "longrope" else None,
            "hf_overrides": model.hf_overrides or {},
            "load_format": load.load_format,
            "download_dir": load.download_dir,
        }
        same = {f.name: getattr(model, f.name) for f in fields(cls) if f.name not in own}
        return cls(**same, **own)
