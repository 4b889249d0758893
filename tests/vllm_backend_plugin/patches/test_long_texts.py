"""A long text costs what is kept of it, and gives the tokens that all of it would."""

import random
from contextlib import contextmanager
from itertools import product

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TokenizersBackend
from vllm import PoolingParams, SamplingParams
from vllm.exceptions import VLLMValidationError

from support.checkpoints import EMBEDDER, SMOLLM
from support.engines import engine
from support.families import FAMILIES
from support.sentence_models import HELD_OUT, WHOLE_PROMPTS, modules, save_bert, write
from vllm_backend_plugin.patches.upstream_fixes.clipping import clip
from vllm_backend_plugin.patches.upstream_fixes.pooling.pairs import PairTokenizer

# Its middle decides no token at either end, so the oracle can leave that out.
HUGE = "It begins here. " + HELD_OUT * (10_000_000 // len(HELD_OUT)) + " And so it ends."
ENDS = HUGE[:5000] + HUGE[-5000:]
each_side = pytest.mark.parametrize("side", [None, "right", "left"])


@contextmanager
def little_tokenized():
    """Counts the characters that any tokenizer is given."""
    original, sizes = TokenizersBackend._encode_plus, []

    def counting(self, text, text_pair=None, **options):
        sizes.append(len(str(text)) + len(str(text_pair)))
        return original(self, text, text_pair, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TokenizersBackend, "_encode_plus", counting)
        yield
    assert 0 < sum(sizes) < 100_000


def truncating(side):
    return {"tokenization_kwargs": {"truncate_prompt_tokens": 64, "truncation_side": side}}


def tokens_of(model, side, *texts):
    tokenizer = AutoTokenizer.from_pretrained(model, truncation_side=side)
    return tokenizer(*texts, truncation=True, max_length=64)["input_ids"]


def awkward_texts():
    generator = random.Random(0)
    pieces = [*HELD_OUT.split(), "\n\n", " " * 40, "你好", "é", "🙂", "[SEP]", "<s>", "x" * 150]
    yield from ("".join(generator.choices(pieces, k=3000)) for _ in range(2))
    digits = "".join(generator.choices("0123456789", k=9000))
    runs = [digits, " " * 9000, "a" * 9000, "ha" * 4500, "你好" * 4500, "=" * 9000, "123" * 3000]
    for run in runs:
        yield from (run[start:] + HELD_OUT + run[start:] for start in (0, 1, 2))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "model",
    [
        EMBEDDER,
        SMOLLM,
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base")
        ),
    ],
)
def test_a_piece_has_the_tokens_of_the_whole(model, side):
    tokenizer, clipped = AutoTokenizer.from_pretrained(model, truncation_side=side), 0
    for text in awkward_texts():
        piece = clip(tokenizer, text, 20, side)
        clipped += len(piece) < len(text)
        actual, expected = tokenizer([piece, text], truncation=True, max_length=20)["input_ids"]
        assert actual == expected, text[:20]
    assert clipped >= 5


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_pair_is_cut_as_its_tokenizer_would(side):
    tokenizer = AutoTokenizer.from_pretrained(EMBEDDER, truncation_side=side)
    words = HELD_OUT.replace("the", "[SEP]").split()
    for most, first, second in product([5, 6, 11, 12], range(9), range(9)):
        query, document = " ".join(words[:first]), " ".join(words[20 : 20 + second])
        actual = PairTokenizer(tokenizer, most, True, False)(query, document)
        expected = tokenizer([query], [document], truncation=True, max_length=most)
        assert actual == {key: expected[key][0] for key in ("input_ids", "token_type_ids")}


def test_a_text_that_cannot_be_cut_is_refused():
    with pytest.raises(VLLMValidationError, match="long runs of blanks"):
        clip(AutoTokenizer.from_pretrained(EMBEDDER), " " * 10_000_000 + "Hi", 20, "right")


class TestAnEmbedder:
    @pytest.fixture(scope="class")
    def llm(self, tmp_path_factory):
        folder = write(save_bert(tmp_path_factory.mktemp("bert"), EMBEDDER), modules())
        with engine(folder, **WHOLE_PROMPTS) as llm:
            yield llm

    @each_side
    def test_truncated(self, llm, side):
        with little_tokenized():
            (result,) = llm.embed(HUGE, use_tqdm=False, **truncating(side))
        assert result.prompt_token_ids == tokens_of(EMBEDDER, side or "right", ENDS)

    def test_scored(self, llm):
        limited = PoolingParams(extra_kwargs={"max_tokens_per_doc": 62})
        for options in truncating(None), {"pooling_params": limited}:
            with little_tokenized():
                (result,) = llm.score("Hi", HUGE, use_tqdm=False, **options)
            assert result.prompt_token_ids[4:] == tokens_of(EMBEDDER, "right", ENDS)

    def test_refused(self, llm):
        cause = r"Input 1 \(counting from 0\) is too long.* 512 tokens.*truncate_prompt_tokens"
        with little_tokenized(), pytest.raises(VLLMValidationError, match=cause):
            llm.embed(["Hi", HUGE, "Hi"], use_tqdm=False)

    def test_blanks_do_not_make_a_text_too_long(self, llm):
        text = "Hi" + " " * 50_000 + "there"
        for options in {}, truncating("left"), truncating("right"):
            (result,) = llm.embed(text, use_tqdm=False, **options)
            assert result.prompt_token_ids == tokens_of(EMBEDDER, "right", "Hi there")


class TestAReranker:
    @pytest.fixture(scope="class")
    def llm(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("reranker")
        save_bert(folder, EMBEDDER, AutoModelForSequenceClassification, num_labels=1)
        with engine(folder, **WHOLE_PROMPTS) as llm:
            yield llm

    @each_side
    def test_truncated(self, llm, side):
        with little_tokenized():
            results = llm.score(["Hi", HUGE], [HUGE, "Hi"], use_tqdm=False, **truncating(side))
        expected = tokens_of(EMBEDDER, side or "right", ["Hi", ENDS], [ENDS, "Hi"])
        assert [each.prompt_token_ids for each in results] == expected

    def test_a_limit_for_each_document(self, llm):
        limited = PoolingParams(extra_kwargs={"max_tokens_per_doc": 60})
        with little_tokenized():
            (result,) = llm.score("Hi", HUGE, use_tqdm=False, pooling_params=limited)
        assert result.prompt_token_ids == tokens_of(EMBEDDER, "right", "Hi", ENDS)

    def test_refused(self, llm):
        with little_tokenized(), pytest.raises(VLLMValidationError, match=r"document 1 .*too long"):
            llm.score("Hi", ["Hi", HUGE], use_tqdm=False)


class TestADecoder:
    ONE_TOKEN = SamplingParams(max_tokens=1)

    @pytest.fixture(scope="class")
    def llm(self, tmp_path_factory):
        FAMILIES["Llama"].save(folder := tmp_path_factory.mktemp("llama"))
        with engine(folder) as llm:
            yield llm

    @each_side
    def test_truncated(self, llm, side):
        chat, template = [{"role": "user", "content": HUGE}], "{{ messages[0].content }}"
        options = {"use_tqdm": False} | truncating(side)
        with little_tokenized():
            results = llm.generate(HUGE, self.ONE_TOKEN, **options)
            results += llm.chat(chat, self.ONE_TOKEN, chat_template=template, **options)
        expected = tokens_of(llm.model_config.model, side or "left", ENDS)
        assert [each.prompt_token_ids for each in results] == [expected] * 2

    def test_refused(self, llm):
        with little_tokenized(), pytest.raises(VLLMValidationError, match="maximum context length"):
            llm.generate(HUGE, self.ONE_TOKEN, use_tqdm=False)
