"""Prism's converter and reader could share a mistake, so each is also checked against llama.cpp's other half."""

import subprocess
import sys

import numpy as np
import pytest

from bench import llama_cpp
from prism.weights.convert import converted
from tests.models.test_against_transformers import FIXTURES
from tests.support.checkpoints import POSITIONS, PROMPT, write_checkpoint
from tests.support.reference import all_logits, load, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
NAMES = ["llama-q8", "qwen2-q8", "qwen3-q8", "qwen3-moe", "qwen35", "qwen35-moe", "gemma3", "gemma4", "gemma4-moe"]


def typical_error(found, expected):
    """The median, since rounding now and then changes a token's choice of experts."""
    return np.median(list(map(relative_error, found, expected)))


@pytest.fixture(scope="module", autouse=True)
def _peer_loaded():
    llama_cpp.bindings()  # they keep descriptors open, which are no test's leak


@pytest.mark.parametrize("name", NAMES)
def test_each_reads_what_the_other_writes(name, tmp_path):
    from bench.accuracy import peer_logits, quantised

    older = {"architectures": [f"{name[:-3].title()}ForCausalLM"]} if name.endswith("q8") else {}
    folder, theirs = write_checkpoint(tmp_path / name, name, **older), tmp_path / "theirs.gguf"
    with np.load(FIXTURES / "small.npz") as fixtures:
        found = peer_logits(converted(folder, tmp_path, lambda _: None, "BF16"), PROMPT)
        assert typical_error(found[POSITIONS], fixtures[name]) < 0.03  # llama.cpp rounds activations to BF16 too
    options = ["--no-mtp"] * name.startswith("qwen35")
    subprocess.run([sys.executable, "-m", "tests.support.peer_convert", folder, theirs, *options], check=True)
    exact = peer_logits(theirs, PROMPT)
    assert typical_error(all_logits(load(theirs), PROMPT), exact) < 0.005
    ours = [converted(folder, tmp_path, lambda _: None, quant) for quant in ("Q8_0", "Q4_0")]
    for path in [quantised(theirs, "Q5_1", tmp_path / "small.gguf"), *ours]:
        by_prism, by_peer = (
            logits[:, : exact.shape[1]] for logits in (all_logits(load(path), PROMPT), peer_logits(path, PROMPT))
        )
        least = 0.55 if path == ours[0] else 0.8  # on AVX2, Q8_0 has 16-bit activations, where llama.cpp has 8
        assert least < typical_error(by_prism, exact) / typical_error(by_peer, exact) < 1.25
