import pytest

from vllm_backend_plugin.engine.speculation.budget import StepCosts


@pytest.fixture
def drafts_are_free(monkeypatch):
    """Between tiny models no draft would pay, so none would be made."""
    measure = StepCosts.measure

    def free(step, most_rows):
        measure(step, most_rows)
        return StepCosts([1, 10**6], [1, 1] if "Runner" in step.__qualname__ else [1e-6, 1e-6])

    monkeypatch.setattr(StepCosts, "measure", free)
