import hashlib

import pytest

from tests.support.tiny import END, START, Tiny
from tests.support.worker import frame, launched

INVALID = {"type": "error", "id": None, "code": "invalid_request"}
REJECTED = {"type": "error", "id": 0, "code": "rejected_input"}


@pytest.fixture
def model(tmp_path):
    """It has no weights at all."""
    model = Tiny()
    model.tensors.clear()
    asked = {"bos_token_id": START, "add_bos_token": True, "add_eos_token": True}
    model.metadata |= {f"tokenizer.ggml.{key}": value for key, value in asked.items()}
    return model.write(tmp_path / "m.gguf")


def encoded(ids):
    return {"type": "encoded", "id": 0, "prompt_token_count": len(ids), "token_ids": ids}


def test_it_counts_encodes_and_refuses(model):
    with launched(model, "--context", 20, "--reserved-output-tokens", 8, tokens=True) as owner:
        assert owner.ready == {
            "type": "ready",
            "protocol": "bonsai-token-worker-v1",
            "model_sha256": hashlib.sha256(model.read_bytes()).hexdigest(),
            "vocab_size": 261,
            "context": 20,
            "reserved_output_tokens": 8,
            "max_frame_bytes": 1 << 20,
            "special_input": "literal",
            "insert_special": "none",
        }
        for text in ("", "é<|im_end|>"):
            ids = list(text.encode())
            count = {"type": "count", "id": 0, "prompt_token_count": len(ids)}
            assert (
                owner.ask(frame("encode", text=text))
                == owner.ask(frame("encode_tokens", token_ids=ids))
                == encoded(ids)
            )
            assert owner.ask(frame("count", text=text)) == owner.ask(frame("count_tokens", token_ids=ids)) == count
        assert owner.ask(frame("count", text="x" * 13)) == REJECTED
        assert owner.ask(frame("encode_tokens", token_ids=[260])) == encoded([260])
        for ids in ([261], [2**40], [1] * 13):
            assert owner.ask(frame("count_tokens", token_ids=ids)) == REJECTED
        twice = frame("count", text="a").replace(b"}", b',"text":"a"}')
        for data in (b"", twice, frame("reset"), frame("encode", text=None), frame("encode_tokens", token_ids=[-1])):
            assert owner.ask(data) == INVALID
        owner.write(frame("count", text="whole, but with no line feed"))
        owner.process.stdin.close()
        assert owner.read() == INVALID and owner.outcome() == (0, b"", [])


def test_special_tokens_and_a_frame_limit_that_leaves_out_the_line_feed(model):
    options = ["--special-input", "parse", "--insert-special", "model", "--max-frame-bytes", 64]
    with launched(model, *options, tokens=True) as owner:
        assert owner.ask(frame("encode", text="a<|im_start|>").rjust(64)) == encoded([START, 97, START, END])
        assert owner.ask(frame("encode_tokens", token_ids=[97])) == encoded([97])
        owner.write(b" " * 65)
        status, rest, lines = owner.outcome()
        assert (status, rest, len(lines)) == (1, b"", 1)
