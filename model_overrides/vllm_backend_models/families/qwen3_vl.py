from vllm_backend_models.blocks.layer_inputs import AddedInput
from vllm_backend_models.spec import Attention, Family, Layer, Mlp

FAMILY = Family(
    "Qwen3-VL",
    architectures=("Qwen3VLForConditionalGeneration",),
    layer=lambda config, index: Layer(
        Attention(head_norms=("q_norm", "k_norm")), Mlp(config.hidden_act), ending=AddedInput(index)
    ),
    encoders=("visual",),
    decoder="language_model.model",
    layer_inputs_argument="deepstack_input_embeds",
)
