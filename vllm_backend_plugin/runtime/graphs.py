"""Graph mode: a step's kernels are recorded once for each size, and then replayed."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from vllm.logger import init_logger

from vllm_backend_models.batch import Batch
from vllm_backend_ops.hooks import Graph, Recorder

logger = init_logger(f"vllm.{__name__}")

T = TypeVar("T")

MOST_MIXED_TOKENS = 16
"""Steps in which a request has several tokens are recorded up to this size, so shapes are few."""


class Graphs:
    """Recorded steps by shape. Replay relies on vLLM's runner reusing its input buffers."""

    run_last_again: Callable[[], Any]

    def __init__(self, recorder: Recorder | None) -> None:
        """Without a recorder, every step runs eagerly."""
        self._recorder = recorder
        self._recorded: dict[Hashable, tuple[list[Any], Callable[[], Any]]] = {}
        self._eager: set[Hashable] = set()

    def run(self, key: Hashable, batch: Batch, step: Callable[[], T]) -> T:
        """Returns what `step` does, in memory that lasts until the next call.

        Steps with the same `key` must call the same kernels, on the batch and on fixed buffers.
        """
        self.run_last_again = step
        if key in self._eager or not self._recorder:
            return step()
        addresses = _input_addresses(batch)
        if key in self._recorded and self._recorded[key][0] == addresses:
            self.run_last_again = self._recorded[key][1]
            return self.run_last_again()
        outputs: list[T] = []
        graph = self._recorder.record(lambda: outputs.append(step()))
        if graph.obstacle:
            logger.info_once("Steps that need %s run eagerly.", graph.obstacle)
            self._eager.add(key)
            self._recorded.pop(key, None)
        else:
            self.run_last_again = partial(_replay, graph, outputs[0])
            self._recorded[key] = addresses, self.run_last_again
        return outputs[0]


def _replay(graph: Graph, output: T) -> T:
    graph.replay()
    return output


def _input_addresses(batch: Batch) -> list[Any]:
    inputs = [batch.token_ids, batch.positions, batch.embeddings, *batch.layer_inputs]
    inputs += batch.received.tensors.values() if batch.received else ()
    for pages in {id(each): each for each in batch.pages.values()}.values():
        inputs += pages.slot_mapping, pages.block_table_tensor
        inputs += pages.query_start_loc, pages.seq_lens
    return [t is None or (t.data_ptr(), t.shape, t.stride()) for t in inputs]
