"""An agent's later turns and chats read little but what is new, and get the same bits."""

import random

import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from support.adapters import save_adapter
from support.checkpoints import VOCABULARY, save_tiny, update_config
from support.engines import engine, generate
from support.families import FAMILIES
from support.heads import HEADS
from support.images import picture
from support.speculation import metric
from vllm_backend_plugin.engine.speculation.budget import StepCosts

pytestmark = pytest.mark.usefixtures("drafts_are_free")
slow = pytest.mark.slow

CONTEXT, SYSTEM, STEP = 3072, 1900, 512
END = 1
"""It ends each message, as a chat template does."""
# The models are narrow, but have the states, KV heads and windows of published ones.
MODELS = {
    "Qwen3.5": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    "Granite 4": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "mamba", "attention", "mamba"],
        "num_local_experts": 0,
        "shared_intermediate_size": 64,
        "hidden_size": 512,
        "num_key_value_heads": 4,
        "mamba_expand": 6,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
    },
    "LFM2": {
        "model_type": "lfm2",
        "full_attn_idxs": [2],
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
    "Gemma 3": {
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "sliding_window": 512,
        "head_dim": 256,
        "num_key_value_heads": 1,
    },
}
OPTIONS = {"max_model_len": CONTEXT, "max_num_batched_tokens": STEP}
OPTIONS["kv_cache_memory_bytes"] = 256 << 20


def save(folder, name, **changes):
    sizes = {"num_hidden_layers": 4, "max_position_embeddings": CONTEXT}
    save_tiny(folder, **sizes | MODELS[name] | changes)


def agent_loop(llm, scored=True):
    """Returns each request's answer, and how many of its old tokens it read again."""
    choose, answers, read_again = random.Random(0), [], []

    def text(length):
        return choose.choices(range(3, VOCABULARY), k=length)

    def ask(old, new, length):
        request = {"temperature": 1, "top_k": 3, "seed": 0, "ignore_eos": True, "detokenize": False}
        logprobs = 2 if scored else None
        (result,) = generate(llm, [old + new], max_tokens=length, logprobs=logprobs, **request)
        answers.append((list(result.outputs[0].token_ids), result.outputs[0].logprobs))
        read_again.append(len(old) - result.num_cached_tokens)
        return old + new + answers[-1][0]

    system = [*text(SYSTEM - 1), END]
    chat = ask([], system + text(40), 90)
    # One answer ends just at a checkpoint, one is too short for any, and one fills a block.
    for new, length in (50, 97), (70, 5), (33, 150):
        chat = ask(chat, text(new), length)
    # A template may drop the last answer, as it does a model's thoughts.
    ask(chat[:-150], text(20), 3)
    for _ in range(2):
        ask(system, text(40), 3)
    return answers, read_again


def assert_reuse_is_fine_and_exact(model, scored=True, **options):
    with engine(model, enable_prefix_caching=False, **OPTIONS | options) as llm:
        expected, _ = agent_loop(llm, scored)
    with engine(model, speculation=True, **OPTIONS | options) as llm:
        answers, (_, *turns, second_chat, third_chat) = agent_loop(llm, scored)
        block = llm.llm_engine.vllm_config.cache_config.block_size
    assert answers == expected
    assert max(*turns, third_chat) <= 64
    assert second_chat <= 64 + block


@pytest.mark.parametrize(
    "name", ["Qwen3.5", "Gemma 3", "LFM2", pytest.param("Granite 4", marks=slow)]
)
def test_an_agent_loop(name, tmp_path):
    save(tmp_path, name)
    assert_reuse_is_fine_and_exact(tmp_path)


@slow
def test_a_model_with_no_full_attention_reuses_a_system_prompt(tmp_path):
    FAMILIES["RecurrentGemma"].save(tmp_path, max_position_embeddings=CONTEXT, eos_token_id=END)
    assert_reuse_is_fine_and_exact(tmp_path)


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"kv_cache_dtype": "int8_per_token_head"},
        {"tensor_parallel_size": 2},
        {"max_num_batched_tokens": CONTEXT},
    ],
    ids=lambda options: next(iter(options)),
)
def test_with_other_options(options, tmp_path):
    save(tmp_path, "Qwen3.5")
    assert_reuse_is_fine_and_exact(tmp_path, **options)


@slow
def test_on_two_pipeline_stages(tmp_path):
    save(tmp_path, "Qwen3.5", layer_types=["linear_attention", "full_attention"] * 2)
    assert_reuse_is_fine_and_exact(tmp_path, pipeline_parallel_size=2)


def test_with_images_adapters_and_a_head(tmp_path):
    """Each keeps its own prefixes, although the tokens are the same."""

    def turns(llm, width, adapter):
        tokens = [*range(50, 120), *marks, *range(50, 90)]
        params = SamplingParams(seed=0, top_k=3, logprobs=1, max_tokens=100, ignore_eos=True)
        for _ in range(2):
            prompt = {"prompt_token_ids": tokens, "multi_modal_data": {"image": picture(width, 64)}}
            (result,) = llm.generate(prompt, params, lora_request=adapter, use_tqdm=False)
            tokens = [*tokens, *result.outputs[0].token_ids, 5]
            yield (
                result.outputs[0].logprobs,
                len(result.prompt_token_ids) - result.num_cached_tokens,
            )

    def all_turns(**options):
        adapter = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
        options |= {"enable_lora": True, "max_model_len": 512, "max_num_batched_tokens": 256}
        with engine(tmp_path, **options) as llm:
            cases = (64, None), (65, None), (64, adapter)
            return zip(*(turn for case in cases for turn in turns(llm, *case)), strict=True)

    model = HEADS["Qwen3.5 with images"](tmp_path).oracle.args[0]
    update_config(
        tmp_path, text_config=model.config.text_config.to_dict() | {"max_position_embeddings": 512}
    )
    save_adapter(tmp_path / "adapter", model, ("down_proj",))
    roles = "vision_start", "image", "vision_end"
    marks = [getattr(model.config, f"{role}_token_id") for role in roles]
    answers, read = all_turns(speculation=True)
    assert answers == next(all_turns(enable_prefix_caching=False))
    assert max(read[1::2]) <= 1 + 64


def test_in_bursts(tmp_path, monkeypatch):
    costs = StepCosts([1, 32], [0.001, 0.032])  # No draft pays.
    monkeypatch.setattr(StepCosts, "measure", lambda *_: costs)
    save(tmp_path, "Qwen3.5")
    assert_reuse_is_fine_and_exact(tmp_path, scored=False)


def test_a_crowd_in_a_small_cache_gets_the_same_answers(tmp_path):
    """Checkpoints are evicted, shared and copied, while requests are preempted."""

    def conversations(llm):
        choose, results = random.Random(0), []
        chats = [choose.choices(range(3, VOCABULARY), k=150)] * 6
        for _ in range(4):
            chats = [chat + choose.choices(range(3, 6), k=choose.randint(1, 2)) for chat in chats]
            params = [
                SamplingParams(seed=0, top_k=2, logprobs=1, ignore_eos=True, max_tokens=length)
                for length in choose.choices(range(1, 140), k=len(chats))
            ]
            outputs = llm.generate([{"prompt_token_ids": x} for x in chats], params, use_tqdm=False)
            results += [each.outputs[0].logprobs for each in outputs]
            chats = [[*x.prompt_token_ids, *x.outputs[0].token_ids] for x in outputs]
        return results

    FAMILIES["Qwen3.5"].save(tmp_path, max_position_embeddings=CONTEXT)
    with engine(tmp_path, max_model_len=800, enable_prefix_caching=False) as llm:
        expected = conversations(llm)
    for blocks in 24, 200:
        options = {"num_gpu_blocks_override": blocks, "disable_log_stats": False}
        with engine(tmp_path, speculation=True, max_model_len=800, **options) as llm:
            assert conversations(llm) == expected
            assert metric(llm, "prefix_cache_hits") > 1000
            assert bool(metric(llm, "num_preemptions")) == (blocks == 24)
