"""Small random checkpoints, with weights large enough that a wrong formula shows."""

import copy
import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.pytorch_utils import Conv1D

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VOCABULARY = 259  # no multiple of anything, so that vLLM pads it

TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
# For the checkpoints that are kept in tests/fixtures.
SMALLEST = {"hidden_size": 32, "intermediate_size": 42, "num_hidden_layers": 2, "head_dim": 16}
LLAMA3_ROTARY = {
    "rope_type": "llama3",
    "rope_theta": 10_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10_000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}


def save_tokenizer(folder):
    tokens = ["<s>", "</s>", "<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def random_values(name, shape):
    """Exact in bfloat16, so that every dtype loads the same model."""
    noise = torch.randn(shape)
    if len(shape) > 1:
        return (1.5 * noise / shape[-1] ** 0.5).bfloat16().float()
    return (0.3 * noise + name.endswith("weight")).bfloat16().float()


def randomize_buffers(model):
    """Some values that training sets are no parameters."""
    for name, buffer in model.named_buffers():
        if name.endswith(("correction_bias", "expert_bias", "layer_scalar")):
            buffer += random_values(name, buffer.shape) / 3


def save_tiny(folder, model_type, **options):
    """Returns the transformers model, which is the oracle."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **TINY | copy.deepcopy(options))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        parameter.data = random_values(name, parameter.shape)
        if name.endswith("recurrent_param"):  # so that some channels remember for long
            parameter.data = torch.linspace(-8, 1, len(parameter)).bfloat16().float()
    randomize_buffers(model)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    # With saturated gates, its float32 1 - a * a cancels, and costs it 8e-3.
    return model.double() if model_type == "recurrent_gemma" else model


def update_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def oracle_logprobs(model, tokens):
    """Row i is the distribution of token i + 1."""
    with torch.no_grad():
        return (
            model(torch.tensor([tokens[:-1]]), use_cache=False)
            .logits[0]
            .float()
            .log_softmax(dim=-1)
        )


def with_plain_int8(model):
    """A copy whose linears round each row of their weight and of their input to 255 levels."""

    def rounded(rows):
        step = rows.abs().amax(dim=-1, keepdim=True) / 127
        return (rows / step).round() * step

    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            weight = (
                rounded(layer.weight.T).T if isinstance(layer, Conv1D) else rounded(layer.weight)
            )
            layer.weight = torch.nn.Parameter(weight)
            layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
        elif type(layer).__name__.endswith("Experts"):
            for weight in (layer.gate_up_proj, layer.down_proj):
                weight.data = rounded(weight.mT).mT if layer.is_transposed else rounded(weight)
            layer.register_forward_pre_hook(lambda _, inputs: (rounded(inputs[0]), *inputs[1:]))
            layer._apply_gate = lambda x, exact=layer._apply_gate: rounded(exact(x))
    return model
