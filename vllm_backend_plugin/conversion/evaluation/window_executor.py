"""The executor of an engine that runs one window of text at a time, in this process."""

from vllm.v1.executor.uniproc_executor import UniProcExecutor


class WindowExecutor(UniProcExecutor):
    """Builds the model for its whole context, and then has vLLM plan the cache for one window.

    A small `max_model_len` from the start would change the maths: it chooses LongRoPE's factors.
    """

    window: int

    @classmethod
    def of(cls, window: int) -> type["WindowExecutor"]:
        """Returns a class, which is what vLLM's `distributed_executor_backend` takes."""
        return type(cls.__name__, (cls,), {"window": window})

    def _init_executor(self) -> None:
        super()._init_executor()
        context = min(self.model_config.max_model_len, self.window + 1)  # one token is sampled
        self.collective_rpc("update_max_model_len", args=(context,))
