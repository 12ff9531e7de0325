"""Prism's converter and reader could share a mistake, so each is also checked against llama.cpp's other half."""

import subprocess
import sys

import numpy as np
import pytest

from prism.weights.convert import converted
from tests.models.test_against_transformers import FIXTURES
from tests.support.checkpoints import POSITIONS, PROMPT, write_checkpoint
from tests.support.reference import all_logits, load, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
NAMES = ["llama-q8", "qwen2-q8", "qwen3-q8", "qwen3-moe", "qwen35", "qwen35-moe", "gemma3", "gemma4", "gemma4-moe"]


def typical_error(found, expected):
    """The median, since rounding now and then changes a token's choice of experts."""
    return np.median(list(map(relative_error, found, expected)))


@pytest.mark.parametrize("name", NAMES)
def test_each_reads_what_the_other_writes(name, tmp_path):
    from bench.accuracy import peer_logits, quantised

    folder, theirs = write_checkpoint(tmp_path / name, name), tmp_path / "theirs.gguf"
    with np.load(FIXTURES / "small.npz") as fixtures:
        for quant, bound in [("BF16", 0.03), ("Q8_0", 0.1)]:
            found = peer_logits(converted(folder, tmp_path, lambda _: None, quant), PROMPT)
            assert typical_error(found[POSITIONS], fixtures[name]) < bound
    subprocess.run([sys.executable, "-m", "tests.support.peer_convert", folder, theirs], check=True)
    for path, bound in [(theirs, 0.005), (quantised(theirs, "Q5_1", tmp_path / "small.gguf"), 0.06)]:
        assert typical_error(all_logits(load(path), PROMPT), peer_logits(path, PROMPT)) < bound
