"""The projections that a checkpoint holds apart, and that run as one linear."""

_FUSED = [
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("fc11", "fc12"),
]


def fused_with(module: str) -> list[str]:
    """Names the other modules that run in one linear with this one, if the model has them."""
    parent, _, own = module.rpartition(".")
    return [f"{parent}.{part}" for parts in _FUSED if own in parts for part in parts if part != own]
