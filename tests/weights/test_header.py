import contextlib
import json
import os
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prism import ModelError
from prism.kernels.matrix import Matrix
from prism.models.registry import describe
from prism.text.tokenizer import Tokenizer
from prism.weights.file import ModelFile
from prism.weights.formats import FORMATS
from tests.kernels.test_products import program_for
from tests.support.reference import last_logits, new_team
from tests.support.tiny import Tiny


def test_it_agrees_with_the_gguf_package(tiny):
    theirs = gguf.GGUFReader(tiny)
    with ModelFile(tiny) as ours:
        for key, value in ours.metadata.items():
            assert np.array_equal(value, theirs.fields[key].contents())
        assert {(t.name, t.shape, t.offset, t.size) for t in ours.tensors.values()} == {
            (t.name, t.data.shape, t.data_offset, t.n_bytes) for t in theirs.tensors
        }


@pytest.mark.parametrize(("kind", "group"), [("Q2_0", 64), ("Q2_0_g128", 128)])
def test_offsets_tell_the_two_q2_0_layouts_apart(kind, group, tmp_path):
    path = Tiny(kind=kind).write(tmp_path / "model.gguf")
    with ModelFile(path) as file:
        assert file.tensors["output.weight"].format.block_weights == group
    path.write_bytes(path.read_bytes()[:-64])
    with pytest.raises(ModelError, match="neither"):
        ModelFile(path)


def test_published_blocks(shared):
    for case in json.loads((shared / "formats/blocks.json").read_text()):
        form, data = FORMATS[case["type_id"]], np.frombuffer(bytes.fromhex(case["weights_hex"]), np.uint8)
        row = Matrix(1, case["count"], form.coding, lambda *_, form=form, data=data: form.split(data, 1))
        blocks = zip(case["scales"], case["levels"], strict=True)
        expected = [scale * ("-0+2".index(level) - 1) for scale, levels in blocks for level in levels]
        assert last_logits(program_for(new_team(), row), [0]).tolist() == expected


def _retyped(data, number):
    at = data.index(b"token_embd.weight") + len(b"token_embd.weight") + 4 + 16
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"PK\3\4" + data, "not a GGUF"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (lambda data: b"\n<!DOCTYPE html><title>404</title>", "web page"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "version"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "claims"),
        (lambda data: data[:24] + struct.pack("<Q", 2**60) + data[32:], "past the end"),
        (lambda data: data[:2000], "cut short"),
        (lambda data: data[:-100], "cut short: tensor"),
        (lambda data: _retyped(data, 199), "token_embd.weight.*unknown type 199"),
        (lambda data: _retyped(data, 28), "overlaps"),
        (lambda data: _retyped(data, 26), "token_embd.weight has the type I32"),
    ],
)
def test_damage_is_named(damage, words, tiny, tmp_path):
    (path := tmp_path / "bad.gguf").write_bytes(damage(tiny.read_bytes()))
    with pytest.raises(ModelError, match=words), ModelFile(path) as file:
        describe(file)


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(path := tmp_path / "pipe.gguf")
    with pytest.raises(ModelError, match="regular file"):
        ModelFile(path)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return Tiny(kind="Q2_0", layers=1).write(tmp_path_factory.mktemp("fuzz") / "model.gguf")


@settings(max_examples=600)
@given(st.lists(st.tuples(st.integers(0, 5400), st.binary(min_size=1, max_size=8)), min_size=1, max_size=3))
def test_a_fuzzed_header_loads_or_is_a_model_error(small, edits):
    data = bytearray(small.read_bytes())
    for place, junk in edits:
        data[place : place + len(junk)] = junk
    (path := small.with_name("fuzzed.gguf")).write_bytes(data)
    with contextlib.suppress(ModelError), ModelFile(path) as file:
        assert all(tensor.offset + tensor.size <= len(data) for tensor in file.tensors.values())
        describe(file)
        Tokenizer(file)
