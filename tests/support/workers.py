"""Starts vLLM's workers from a process that has already imported it, which saves 15 s a start."""

import os
from multiprocessing.context import ForkServerContext, ForkServerProcess


class Process(ForkServerProcess):
    """Like a spawned one, it has the environment that its parent had when it was made."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.environment = dict(os.environ)

    def run(self):
        os.environ.clear()
        os.environ.update(self.environment)
        super().run()


def preloaded_context():
    context = ForkServerContext()
    context.Process = Process
    context.set_forkserver_preload(
        [
            "vllm.v1.executor.multiproc_executor",
            "vllm.v1.worker.gpu_worker",
            "vllm.model_executor.models.transformers",
        ]
    )
    return context
