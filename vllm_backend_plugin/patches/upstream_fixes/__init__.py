"""The patches that mend faults which vLLM has on any hardware. Each goes once vLLM is mended."""
