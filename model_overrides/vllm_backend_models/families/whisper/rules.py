"""The rules by which Whisper's tokens are drawn, beyond those that it never draws."""

from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor
from vllm.config import ModelConfig
from vllm.v1.worker.cpu.logits_processors import LogitsProcessor

from vllm_backend_models.families.whisper.prompt import WORDS_TO_TIME, Vocabulary


class TranscriptRules(LogitsProcessor):
    """Makes a request repeat the words that it brings, with timestamps between them.

    Each segment is a timestamp, some words and a timestamp. The model chooses only where the
    segments end, and their times.
    """

    def __init__(self, model: ModelConfig, requests: Any) -> None:
        self._requests = requests
        self._vocabulary = Vocabulary.of(model)
        never_first = model.try_get_generation_config().get("begin_suppress_tokens") or ()
        known = range(model.get_vocab_size())
        self._never_first = torch.tensor([each for each in never_first if each in known]).long()
        # For each request that is being timed, its tokens, and the counts at which a word ends.
        self._transcripts: dict[int, tuple[list[int], set[int]]] = {}

    def suppress_at_start(self, logits: Tensor, batch: Any) -> None:
        """Keeps a transcript from beginning with a blank, or from ending before it has begun."""
        lengths = self._requests.prompt_len_np[batch.idx_mapping_np]
        for row in (batch.seq_lens.numpy()[: len(lengths)] == lengths).nonzero()[0]:
            # A beam search's later prompts end with text.
            if not self._vocabulary.is_text(int(batch.input_ids[batch.logits_indices[row]])):
                logits[row, self._never_first] = -torch.inf

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._transcripts.pop(req_idx, None)
        words = (sampling_params.extra_args or {}).get(WORDS_TO_TIME)
        # A client can set extra arguments too, and must not be able to end the engine with one.
        if not (isinstance(words, list) and words and all(map(self._is_word, words))):
            return False
        self._transcripts[req_idx] = list(chain(*words)), set(accumulate(map(len, words)))
        return True

    def _is_word(self, word: Any) -> bool:
        is_text = self._vocabulary.is_text
        return isinstance(word, list) and all(type(t) is int and is_text(t) for t in word)

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        requests = self._requests
        for row, index in zip(logits, ctx.idx_mapping_np.tolist(), strict=True):
            if transcript := self._transcripts.get(index):
                start, end = requests.prompt_len_np[index], int(requests.total_len[index])
                drawn = requests.all_token_ids[index, start:end].tolist()
                token = self._choose(row, drawn, *transcript)
                row.fill_(-torch.inf)[token] = 0
        return logits

    def _choose(
        self, logits: Tensor, drawn: list[int], text: list[int], word_ends: set[int]
    ) -> int:
        end, timestamps = self._vocabulary.end, self._vocabulary.timestamps
        times = [token for token in drawn if token in timestamps]
        said, in_segment = len(drawn) - len(times), len(times) % 2 == 1
        earliest = times[-1] if times else timestamps.start
        of_times = logits[earliest : timestamps.stop]
        likeliest_time = earliest + int(of_times.argmax())
        if said >= len(text):
            return likeliest_time if in_segment else end
        if not in_segment:
            return likeliest_time
        may_end = drawn[-1] not in timestamps and said in word_ends
        # Whisper's own rule: the times share their probability, so they are weighed together.
        if may_end and of_times.logsumexp(0) > max(logits[:end].max(), logits[text[said]]):
            return likeliest_time
        return text[said]
