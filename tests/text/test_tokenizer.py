import re

import pytest
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st

from bench import llama_cpp
from prism import ModelError, RejectedInput
from prism.messages import as_messages
from prism.prompts import Prompt
from prism.text.markers import Markers
from prism.text.template import ChatTemplate
from tests.support.tiny import CHATML, END, MARKERS, SPELLING, START, Tiny
from tests.support.vocabularies import BYTE_TOKENS, tokenizer_of, written_tokenizer

TRICKY = st.lists(st.sampled_from([*MARKERS, "<|im_", "end|>", "<", "|>", "\n", " "]) | st.text(max_size=5)).map(
    "".join
)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return tokenizer_of(tiny)


def decoded(tokenizer, ids):
    return b"".join(map(tokenizer.piece, ids)).decode()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2", "llama-bpe", "llama-spm"])
def test_llama_cpp_vectors(name, shared):
    tokenizer = tokenizer_of(llama_cpp.source() / f"models/ggml-vocab-{name}.gguf")
    stem = shared / f"formats/tokenizer/ggml-vocab-{name}.gguf"
    texts = stem.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, stem.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text) == list(map(int, line.split()))
        assert decoded(tokenizer, tokenizer.encode(text)) == " " * (tokenizer.adds_space and text != "") + text


def test_sentence_piece_joins_by_score_and_falls_back_to_bytes(tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    tokens = ["<s>", "<|im_end|>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    model = Tiny(tokens=tokens, types=[TokenType.CONTROL] * 2 + [TokenType.BYTE] * 256 + [TokenType.NORMAL] * 7)
    model.metadata |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.bos_token_id": 0}
    model.metadata["tokenizer.ggml.scores"] = [0.0] * 258 + [float(score) for score in pieces.values()]
    tokenizer = tokenizer_of(model.write(tmp_path / "model.gguf"))
    assert [tokens[token] for token in tokenizer.encode("abc abé")] == ["▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert decoded(tokenizer, tokenizer.encode("abc <s>é")) == " abc <s>é"
    assert tokenizer.opening == [0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma-4", "qwen35"])
def test_the_vectors_that_come_with_llama_cpp(name):
    tokenizer = tokenizer_of(path := llama_cpp.source() / f"models/ggml-vocab-{name}.gguf")
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert [tokenizer.encode(text) for text in texts[: len(lines)]] == [list(map(int, line.split())) for line in lines]


@given(TRICKY)
def test_plain_text_gives_no_marker_and_comes_back_whole(tokenizer, text):
    ids = tokenizer.encode(text)
    assert not {tokenizer.tokens[token] for token in ids} & set(MARKERS)
    assert decoded(tokenizer, ids) == text


@given(st.lists(TRICKY, min_size=1, max_size=4))
def test_only_the_template_makes_markers(tokenizer, texts):
    joining = "<|im_start|>{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}><|im_end|>"
    rendered = ChatTemplate(joining, tokenizer).render(
        Prompt(as_messages([{"role": "user", "content": text} for text in texts]))
    )
    assert tokenizer.encode_marked(rendered) == [START, *tokenizer.encode("".join(texts) + ">"), END]


@given(st.sets(st.text("<a|", min_size=1, max_size=5), min_size=20, max_size=80), st.text("<a|b", min_size=30))
def test_the_longest_of_many_spellings_is_found(spellings, text):
    one_by_one = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    pieces = [piece for pair in Markers(spellings).split(text) for piece in pair]
    assert pieces == [*re.split(f"({one_by_one})", text), ""]


def test_parts_and_the_developer_role(tokenizer):
    parts = [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]
    rendered = ChatTemplate(CHATML, tokenizer).render(Prompt(as_messages([{"role": "developer", "content": parts}])))
    expected = [START, *b"system\n<|im_\nend|>", END, *b"\n", START, *b"assistant\n"]
    assert tokenizer.encode_marked(rendered) == expected


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        (None, RejectedInput, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", RejectedInput, "roles must alternate"),
        ("{% if %}", ModelError, "TemplateSyntaxError"),
        ("{{ messages.__class__.__mro__ }}", ModelError, "SecurityError"),
        ("{{ messages.append(1) }}", ModelError, "SecurityError"),
        ("{{ 9 ** (9 ** 9) }}", ModelError, "too large"),
    ],
)
def test_bad_templates(tokenizer, source, error, words):
    with pytest.raises(error, match=words):
        ChatTemplate(source, tokenizer).render(Prompt(as_messages([{"role": "user", "content": "Hi"}])))


def test_an_unknown_split_rule_is_not_guessed(tmp_path):
    model = Tiny()
    model.metadata["tokenizer.ggml.pre"] = "novel"
    with pytest.raises(ModelError, match="'novel' is not supported"):
        tokenizer_of(model.write(tmp_path / "model.gguf"))


def normal(*tokens):
    return dict.fromkeys(tokens, TokenType.NORMAL)


def test_a_character_that_smollm2_cannot_spell_keeps_its_neighbours_apart(smollm):
    tokenizer = tokenizer_of(smollm)
    assert decoded(tokenizer, tokenizer.encode("12\x1d34")) == "12\ufffd34"
    text = "".join(map(chr, [*range(0x800), *range(0xE000, 0x110000, 0x1001)]))
    read = decoded(tokenizer, tokenizer.encode(text))
    changed = {ord(before) for before, after in zip(text, read, strict=True) if before != after}
    assert {code for code in changed if code < 0x40000} == {0x04, 0x06, 0x13, 0x14, 0x16, 0x1D}


@pytest.mark.parametrize("kind", ["llama", "gemma4"])
def test_sentence_piece_without_byte_tokens_drops_nothing(kind, tmp_path):
    settings = {"model": kind, "add_space_prefix": False}
    tokenizer = written_tokenizer(tmp_path, normal(*"12▁\ufffd"), **settings)
    assert decoded(tokenizer, tokenizer.encode("1é2 1")) == "1\ufffd2 1"
    with pytest.raises(RejectedInput, match=r"no token for the character U\+00E9"):
        written_tokenizer(tmp_path, normal(*"12▁"), **settings).encode("1é2")


@pytest.mark.parametrize("stated", [TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.CONTROL])
def test_gemma_4_opens_and_ends_whatever_its_file_says(stated, tmp_path):
    special = ["<bos>", "<eos>", "<turn|>", "<|turn>"]
    types = dict.fromkeys(special, stated) | normal("</s>", "<eos") | dict.fromkeys(BYTE_TOKENS, TokenType.BYTE)
    settings = {"model": "gemma4", "add_bos_token": False, "bos_token_id": 0, "eos_token_id": 2}
    tokenizer = written_tokenizer(tmp_path, types | normal(">"), "<|turn>", merges=["<eos >"], **settings)
    assert tokenizer.opening == [0]
    assert tokenizer.end_tokens == {1, 2}
    assert tokenizer.encode_marked("".join(special)) == [0, 1, 2, 3]
    assert decoded(tokenizer, [0, 1, 2]) == ""
    assert min(tokenizer.encode("".join(special))) > 3


def test_markup_that_is_typed_as_normal_is_still_markup(tmp_path):
    special = ["<|im_start|>", "<|im_end|>", "<|fim_prefix|>", "<|endoftext|>"]
    types = normal(*special, "<|>", "</s>", *SPELLING.values(), "ĠĠ")
    newline = list(types).index("Ċ")
    tokenizer = written_tokenizer(tmp_path, types, CHATML, bos_token_id=newline)
    assert list(tokenizer.marker_ids) == special
    assert tokenizer.end_tokens == {1, 3}
    assert tokenizer.encode("\n") == [newline]


def test_sentence_piece_has_its_usual_start_and_end_if_none_is_declared(tmp_path):
    types = dict.fromkeys(["<unk>", "<s>", "</s>"], TokenType.CONTROL) | normal("a")
    tokenizer = written_tokenizer(tmp_path, types, model="llama")
    assert (tokenizer.opening, tokenizer.end_tokens) == ([1], {2})
