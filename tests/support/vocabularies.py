"""Small vocabularies whose tokens run across every kind of boundary, so that a wrong cut shows."""

import random
from collections import Counter
from functools import cache
from itertools import pairwise

from gguf import TokenType

from prism.text.tokenizer import Tokenizer, check_tokenizer
from prism.weights.file import ModelFile
from tests.support.tiny import SPELLING, Tiny

FRAGMENTS = [*"ab10 \n\t\r,.'_中文の。é\u0301\x1d\xa0\u2581", "'s", "  ", "\n\n", "123"]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def tokenizer_of(path):
    """The tokenizer of a GGUF file."""
    with ModelFile(path) as file:
        check_tokenizer(file, len(file.metadata["tokenizer.ggml.tokens"]))
        return Tokenizer(file)


def written_tokenizer(folder, types, template=None, **settings):
    """The tokenizer of a file with these tokens and their types. `settings` are keys under `tokenizer.ggml`."""
    model = Tiny(layers=0, width=32, template=template)
    own = {"tokens": list(types), "token_type": list(map(int, types.values())), "eos_token_id": None} | settings
    model.metadata |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return tokenizer_of(model.write(folder / "vocabulary.gguf"))


@cache
def _learnt_merges(text):
    symbols = list(text)
    merges = []
    for _ in range(200):
        pair = Counter(pairwise(symbols)).most_common(1)[0][0]
        merges.append(pair)
        spaced = " " + "  ".join(symbols) + " "
        symbols = [part for part in spaced.replace(" {}  {} ".format(*pair), " {}{} ".format(*pair)).split(" ") if part]
    return merges


def learnt_tokenizer(rule, folder):
    """BPE learnt from random text. `rule` is the name of a split rule, or "sentencepiece"."""
    text = "".join(random.Random(0).choices(FRAGMENTS, k=1500))
    types = {"<|im_end|>": TokenType.CONTROL}
    if rule == "sentencepiece":
        text = text.replace(" ", "\u2581")
        types |= dict.fromkeys(BYTE_TOKENS, TokenType.BYTE) | dict.fromkeys(text, TokenType.NORMAL)
        settings = {"model": "llama"}
    else:
        text = "".join(SPELLING[byte] for byte in text.encode())
        types |= dict.fromkeys(SPELLING.values(), TokenType.NORMAL)
        settings = {"pre": rule}
    merges = _learnt_merges(text)
    types |= dict.fromkeys(map("".join, merges), TokenType.NORMAL)
    scores = [-float(index) for index in range(len(types))]
    return written_tokenizer(folder, types, merges=list(map(" ".join, merges)), scores=scores, **settings)
