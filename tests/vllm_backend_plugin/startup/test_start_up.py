"""What cannot be served fails before serving starts, with the cause and the remedy."""

import pytest
from transformers import AutoConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext

from support.checkpoints import save_tiny
from support.engines import engine
from vllm_backend_ops import BackendError
from vllm_backend_plugin.startup.arguments import checked_config


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tiny(folder, "llama", max_position_embeddings=131_072)
    return str(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_lora": True, "fully_sharded_loras": True}, "--fully-sharded-loras. Leave"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8. Use one of auto"),
        ({"block_size": 8}, "--block-size 8. Use a multiple of 16"),
        ({"attention_backend": "FLASH_ATTN"}, "--attention-backend"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ({"compilation_config": {"mode": 3}}, "--compilation-config"),
        ({"speculative_config": {"method": "eagle", "num_speculative_tokens": 2}}, "method eagle"),
        ({"quantization": "awq"}, "no kernels for awq.*--quantization smoothquant"),
        ({"quantization": "smoothquant", "load_format": "dummy"}, "--load-format dummy"),
        ({"enable_prompt_embeds": True}, "prompt embeddings"),
        ({"additional_config": {"mlp_chunk": 4}}, "mlp_chunk: Extra.*are: mlp_chunk_tokens"),
        ({"additional_config": {"mlp_chunk_tokens": 0}}, "greater than 0"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_unsupported_options(llama, options, message):
    with pytest.raises(ValueError, match=message):
        EngineArgs(llama, **options).create_engine_config()


@pytest.mark.parametrize(
    ("model_type", "architecture", "need"),
    [
        ("deepseek_v32", "DeepseekV32ForCausalLM", "sparse attention"),
        ("beam", "BeamForCausalLM", "Triton kernels"),
    ],
)
def test_a_model_that_needs_an_op_we_lack(model_type, architecture, need, tmp_path):
    AutoConfig.for_model(model_type, architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"which needs {need}"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()


@pytest.mark.parametrize(
    ("variables", "error", "message"),
    [
        ({"VBP_BACKEND": "gpu"}, BackendError, "No backend is called 'gpu'.*cpu, reference"),
        ({"VBP_BACKEND": "cpu", "VBP_ISA": "sse9"}, BackendError, "VBP_ISA is 'sse9'"),
        ({"OMP_NUM_THREADS": "many"}, ValueError, "OMP_NUM_THREADS is 'many'"),
    ],
)
def test_wrong_environment(llama, variables, error, message, monkeypatch):
    monkeypatch.delenv("VLLM_OMP_NUM_THREADS_SET_BY_VLLM", raising=False)  # by an earlier engine
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(error, match=message):
        EngineArgs(llama).create_engine_config()


def test_the_context_shrinks_to_fit_the_cache_unless_the_user_chose_it(llama):
    cache = {"kv_cache_memory_bytes": 8 << 20}
    with engine(llama, **cache) as llm:
        fits = llm.model_config.max_model_len
    assert 10_000 < fits < 11_000  # 768 bytes a token
    with (
        pytest.raises(ValueError, match=f"maximum model length is {fits}"),
        engine(llama, max_model_len=20_000, **cache),
    ):
        pass


def test_a_servers_steps_shrink_as_the_model_grows_unless_the_user_chose(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_backend_plugin.system.host.thread_count", lambda *_: 2)

    def steps(width, **options):
        sizes = {"hidden_size": width, "num_attention_heads": 8, "num_hidden_layers": 32}
        AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"], **sizes).save_pretrained(
            tmp_path
        )
        arguments = EngineArgs(str(tmp_path), skip_tokenizer_init=True, **options)
        scheduler = checked_config(arguments, UsageContext.OPENAI_API_SERVER).scheduler_config
        alone = scheduler.max_num_batched_tokens
        return scheduler.max_num_scheduled_tokens or alone, alone, scheduler.max_num_seqs

    defaults = [steps(width) for width in (64, 512, 4096)]
    assert defaults == [(2048, 2048, 256), (416, 512, 256), (64, 256, 64)]
    assert steps(4096, max_num_batched_tokens=1000) == (1000, 1000, 256)
    assert steps(4096, max_num_seqs=100) == (100, 400, 100)
    assert steps(4096, pipeline_parallel_size=2) == (64, 64, 64)
