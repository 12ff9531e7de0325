"""A converted tokenizer against the `tokenizers` library reading the same `tokenizer.json`."""

import json
import random

import pytest
import tokenizers

import prism
from prism import ModelError
from prism.weights.convert import converted
from tests.support.checkpoints import edit_json, write_smallest
from tests.support.tiny import SPELLING
from tests.support.vocabularies import BYTE_TOKENS, tokenizer_of

NFC = {"type": "NFC"}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND = {"type": "Prepend", "prepend": "▁"}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
TEXT = {"Sequence": {"id": "A", "type_id": 0}}
OPENS = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<K>", "type_id": 0}}, TEXT],
    "pair": [TEXT, {"Sequence": {"id": "B", "type_id": 0}}],
    "special_tokens": {"<K>": {"id": "<K>", "ids": [0], "tokens": ["<K>"]}},
}
FRAGMENTS = ["a", "b", " ", "  ", "\n", "e\u0301", "é", "\u212b", "\u1112\u1161\u11ab", "\ufb01", "<K>", "x▁y"]


def metaspace(scheme, split=False):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def added(index, content, **settings):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": index, "content": content} | flags | settings


def described(tokens, merges, byte_fallback, **parts):
    vocabulary = {text: index for index, text in enumerate(["<K>", *tokens, *map("".join, merges)])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": byte_fallback}
    model |= parts.pop("model", {})
    return {"version": "1.0", "added_tokens": [added(0, "<K>", special=True)], "model": model} | parts


def byte_level(**parts):
    return described(SPELLING.values(), [["a", "b"], ["Ġ", "a"]], False, **{"pre_tokenizer": BYTE_LEVEL} | parts)


def sentence_piece(**parts):
    return described([*BYTE_TOKENS, *"▁abé"], [["a", "b"], ["▁", "a"], ["▁", "▁"]], True, **parts)


def tokenizer_from(description, tmp_path, **settings):
    folder = write_smallest(tmp_path / "checkpoint")
    (folder / "tokenizer.json").write_text(json.dumps(description))
    edit_json(folder / "tokenizer_config.json", **settings)
    return tokenizer_of(converted(folder, tmp_path, lambda _: None))


SUPPORTED = {
    "plain": byte_level(),
    "nfc": byte_level(normalizer=NFC),
    "opening": byte_level(post_processor=OPENS),
    "needless byte_fallback": byte_level(model={"byte_fallback": True}),
    "lstrip": byte_level(added_tokens=[added(0, "<K>", special=True, lstrip=True)]),
    "rstrip": byte_level(added_tokens=[added(0, "<K>", special=True, rstrip=True)]),
    "added word": byte_level(added_tokens=[added(0, "<K>", special=True), added(259, "x▁y")]),
    "llama 2": sentence_piece(normalizer={"type": "Sequence", "normalizers": [PREPEND, REPLACE]}, post_processor=OPENS),
    "gemma with nfc": sentence_piece(normalizer={"type": "Sequence", "normalizers": [NFC, REPLACE]}),
    **{scheme: sentence_piece(pre_tokenizer=metaspace(scheme)) for scheme in ("first", "always", "never")},
}


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", SUPPORTED)
def test_tokens_are_the_librarys(name, saved_again, tmp_path):
    reference = tokenizers.Tokenizer.from_str(json.dumps(SUPPORTED[name]))
    ours = tokenizer_from(json.loads(reference.to_str()) if saved_again else SUPPORTED[name], tmp_path)
    if hasattr(reference, "compile"):
        reference = reference.compile()
    choices = random.Random(0).choices
    for text in ("".join(choices(FRAGMENTS, k=6)) for _ in range(200)):
        assert ours.opening + ours.encode_marked(text) == reference.encode(text).ids, text


def test_normalising_makes_no_marker(tmp_path):
    tokenizer = tokenizer_from(SUPPORTED["nfc"], tmp_path)
    disguised = "<\u212a>"  # the Kelvin sign, which NFC turns into K
    ids = tokenizer.encode_marked(tokenizer.markers.escape(disguised))
    assert 0 not in ids
    assert tokenizer.decode(ids) == "<K>"


async def test_a_constrained_reply_is_not_normalised(tmp_path):
    folder = write_smallest(tmp_path / "checkpoint")
    edit_json(folder / "tokenizer.json", normalizer=NFC)
    async with prism.Supervisor(folder) as supervisor:
        assert await supervisor.tokenize("cafe\u0301") == list("café".encode())
        reply = await supervisor.chat("Hi", schema={"const": "cafe\u0301"})
    assert reply.parsed == "cafe\u0301"


def test_a_token_that_only_the_settings_list_is_added(tmp_path):
    listed = {"260": {"content": "<tool_call>", "special": False}}
    tokenizer = tokenizer_from(SUPPORTED["plain"], tmp_path, added_tokens_decoder=listed)
    assert tokenizer.encode_marked("<tool_call>") == [260]


@pytest.mark.parametrize(
    ("description", "words"),
    [
        (byte_level(normalizer={"type": "NFKC"}), "NFKC normalizer"),
        (byte_level(normalizer=REPLACE), "Replace normalizer"),
        (byte_level(pre_tokenizer=None), "neither ByteLevel nor byte_fallback"),
        (byte_level(model={"end_of_word_suffix": "</w>"}), "end_of_word_suffix"),
        (byte_level(model={"dropout": 0.1}), "dropout"),
        (byte_level(added_tokens=[added(259, "word", single_word=True)]), "single_word"),
        (byte_level(post_processor={"type": "RobertaProcessing"}), "RobertaProcessing post-processor"),
        (byte_level(post_processor=OPENS | {"single": OPENS["single"][:1] + OPENS["single"]}), "bos_token"),
        (sentence_piece(normalizer=REPLACE | {"pattern": {"String": "\t"}}), "Replace normalizer"),
        (sentence_piece(normalizer=REPLACE, pre_tokenizer={"type": "Digits"}), "Digits pre-tokenizer"),
        (sentence_piece(pre_tokenizer=metaspace("always", split=True)), "Metaspace pre-tokenizer"),
        (sentence_piece(), "does not write spaces"),
    ],
)
def test_other_settings_are_refused_by_name(description, words, tmp_path):
    with pytest.raises(ModelError, match=words):
        tokenizer_from(description, tmp_path)
