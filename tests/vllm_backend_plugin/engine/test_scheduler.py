"""Our scheduler: its steps, and its place beside one that the user has chosen."""

import pytest
from vllm import SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler

from support.checkpoints import save_tiny
from support.engines import engine, scores


def test_the_users_scheduler_runs_and_a_request_can_still_fail_alone(tmp_path):
    steps = []

    class Counting(Scheduler):
        def schedule(self, *args, **kwargs):
            steps.append(output := super().schedule(*args, **kwargs))
            return output

    save_tiny(tmp_path, "llama")
    stuck = SamplingParams(allowed_token_ids=[67], stop_token_ids=[67], min_tokens=1)
    params = [stuck, SamplingParams(max_tokens=3, ignore_eos=True)]
    with engine(tmp_path, scheduler_cls=Counting) as llm:
        results = llm.generate([{"prompt_token_ids": [11, 22]}] * 2, params, use_tqdm=False)
    assert [each.outputs[0].finish_reason for each in results] == ["error", "length"]
    assert [step.total_num_scheduled_tokens for step in steps[:3]] == [4, 1, 1]


def test_a_class_that_is_no_scheduler_is_refused(tmp_path):
    save_tiny(tmp_path, "llama")
    with pytest.raises(ValueError, match="must be a subclass"):
        scores(tmp_path, scheduler_cls="vllm.v1.core.sched.interface.SchedulerInterface")


def test_only_a_request_that_is_alone_takes_long_steps(tmp_path):
    steps = []

    class Counting(Scheduler):
        def schedule(self, *args, **kwargs):
            steps.append((output := super().schedule(*args, **kwargs)).total_num_scheduled_tokens)
            return output

    def steps_of(*lengths):
        steps.clear()
        prompts = [{"prompt_token_ids": [length] * length} for length in lengths]
        llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
        return [each for each in steps if each]

    save_tiny(tmp_path, "llama")
    budgets = {"max_num_scheduled_tokens": 8, "max_num_batched_tokens": 32, "max_num_seqs": 4}
    with engine(tmp_path, scheduler_cls=Counting, **budgets) as llm:
        assert steps_of(70) == [32, 32, 6]
        assert steps_of(16, 40) == [8, 8, 32, 8]
