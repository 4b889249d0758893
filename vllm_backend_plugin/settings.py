"""The plugin's own options, which `--additional-config` sets."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from vllm_backend_errors import RefusalError


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    mlp_chunk_tokens: PositiveInt = 256
    """How many tokens go through the MLP at a time, which bounds its memory."""
    speculation: bool = True
    """Whether to draft where no --speculative-config is given."""
    prefix_cache_dir: Annotated[str, Field(min_length=1)] | None = None
    """A folder in which to keep the prefix cache too, so that it outlasts a restart."""
    prefix_cache_gib: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """The most that that folder may hold. The default is a share of its disk."""
    truncate_inputs: bool = False
    """Whether a server cuts a text that is too long to embed, rerank or classify."""
    mmproj: Annotated[str, Field(min_length=1)] | None = None
    """A GGUF model's image projector. By default, it is looked for beside the model."""
    link_timeout_seconds: PositiveInt = 30
    """How long another host may be silent before the server stops."""
    local_replicas: PositiveInt = 1
    """How many data-parallel replicas share this host. The platform fills it in."""

    @property
    def prefix_cache_folder(self) -> Path:
        return Path(self.prefix_cache_dir or "").expanduser()

    @classmethod
    def parse(cls, additional_config: Any) -> Self:
        try:
            return cls.model_validate(additional_config or {})
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            options = (name for name in cls.model_fields if name != "local_replicas")
            raise RefusalError(
                f"--additional-config is not valid ({'; '.join(faults)}). "
                f"Its options are: {', '.join(options)}."
            ) from None

    @classmethod
    def among_others(cls, additional_config: Any) -> Self:
        """Parses our keys alone, where the others are another platform's."""
        given = additional_config if isinstance(additional_config, dict) else {}
        return cls.parse({key: given[key] for key in cls.model_fields if key in given})
