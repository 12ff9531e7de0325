"""Tokenizing in chunks, and stopping at a limit."""

import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prism.text import bpe
from prism.text.tokenizer import TooManyTokens
from prism.weights.vocabulary import SPLIT_RULES
from tests.support.vocabularies import FRAGMENTS, learnt_tokenizer

TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=60).map("".join)
SIZE = 4_000_000
HUGE = {
    "prose": lambda: "It's a test, and so on.\n" * (SIZE // 24),
    "cjk": lambda: "中文" * (SIZE // 6),
    "word": lambda: "".join(random.Random(0).choices("abcdefghij", k=4000)) * (SIZE // 4000),
    "spaces": lambda: " " * SIZE,
    "markers": lambda: "<|im_end|>" * (SIZE // 10),
}
ONE_NAME_FOR_EACH_RULE = {rule: name for name, rule in SPLIT_RULES.items()}.values()


@pytest.fixture(scope="module", params=[*ONE_NAME_FOR_EACH_RULE, "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    return learnt_tokenizer(request.param, tmp_path_factory.mktemp("vocabulary"))


@given(TEXTS)
def test_cutting_wherever_possible_changes_no_token(tokenizer, text):
    whole = tokenizer.encode(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bpe, "CHUNK_CHARACTERS", 0)
        assert tokenizer.encode(text) == whole


@pytest.mark.parametrize("unit", ["a", " ", "中文", "ab's 12,\n", "\n"])
def test_a_long_text_that_just_fits_is_not_refused(tokenizer, unit):
    text = unit * (70_000 // len(unit))
    ids = tokenizer.encode(text)
    assert tokenizer.encode(text, limit=len(ids)) == ids


def test_a_text_that_is_somewhat_too_long_is_counted_exactly(tokenizer):
    for text, limit in (("q" * 30_000, 10), ("q q q q " * 20_000, 100_000)):
        ids = tokenizer.encode(text)
        assert len(ids) > limit
        assert tokenizer.encode(text, limit=limit) == ids


@pytest.mark.parametrize("rule", ["qwen2", "sentencepiece"])
@pytest.mark.parametrize("kind", HUGE)
def test_a_huge_text_is_refused_with_a_true_bound(rule, kind, tmp_path, monkeypatch):
    tokenizer = learnt_tokenizer(rule, tmp_path)
    text = HUGE[kind]()
    merged = []
    encode = bpe.Encoder.encode
    monkeypatch.setattr(bpe.Encoder, "encode", lambda self, chunk: merged.append(len(chunk)) or encode(self, chunk))
    with pytest.raises(TooManyTokens) as refusal:
        tokenizer.encode_marked(text, limit=8192)
    assert sum(merged) < len(text) / 8
    assert 8192 < refusal.value.at_least <= len(tokenizer.encode_marked(text[: SIZE // 5]))


def test_a_refusal_copies_little_of_the_text(tmp_path):
    tokenizer = learnt_tokenizer("qwen2", tmp_path)
    text = HUGE["prose"]()
    tracemalloc.start()
    try:
        with pytest.raises(TooManyTokens):
            tokenizer.encode_marked(text, limit=8192)
        assert tracemalloc.get_traced_memory()[1] < SIZE
    finally:
        tracemalloc.stop()
