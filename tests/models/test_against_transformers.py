from pathlib import Path

import numpy as np
import pytest

import prism
from prism.weights.convert import converted
from tests.support.checkpoints import CONFIGS, POSITIONS, PROMPT, write_checkpoint
from tests.support.reference import all_logits, last_logits, load, log_softmax, relative_error
from tests.support.texts import CONVERSATION

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.mark.parametrize("name", CONFIGS)
def test_small_models(name, tmp_path):
    quant = "Q8_0" if name.endswith("q8") else "BF16"
    program = load(converted(write_checkpoint(tmp_path / name, name), tmp_path, lambda _: None, quant))
    with np.load(FIXTURES / "small.npz") as fixtures:
        for position, expected in zip(POSITIONS, fixtures[name], strict=True):
            found = last_logits(program, PROMPT[: position + 1])
            # Gemma 4 does not scale its scores down, so the cache's half precision shows more.
            assert relative_error(found, expected) < (0.04 if quant == "Q8_0" else 0.005 if "gemma4" in name else 0.003)
    assert np.array_equal(last_logits(program, PROMPT, 1, threads=1), found)
    assert np.array_equal(last_logits(program, PROMPT, 41), found)


def check_close_to_float32(logits):
    with np.load(FIXTURES / "smollm.npz") as fixture:
        tokens, likeliest, expected = fixture["tokens"].tolist(), fixture["likeliest"], np.exp(fixture["chances"])
    found = np.exp(np.take_along_axis(log_softmax(logits(tokens)), likeliest.astype(int), 1))
    expected, found = (np.column_stack([top, np.maximum(1e-7, 1 - top.sum(1))]) for top in (expected, found))
    # Over the whole vocabulary llama.cpp has 0.00425 on these tokens. Lumping the tail gives less.
    assert (expected * np.log(expected / found)).sum(1).mean() < 0.00425
    assert (found[:, :-1].argmax(1) == 0).mean() > 0.93


def test_smollm_stays_close_to_float32(smollm):
    check_close_to_float32(lambda tokens: all_logits(load(smollm), tokens))


async def test_smollm_reads_the_same_tokens_and_answers(smollm):
    async with prism.Supervisor(smollm) as supervisor:
        with np.load(FIXTURES / "smollm.npz") as fixture:
            assert await supervisor.tokenize(CONVERSATION) == fixture["tokens"].tolist()
        reply = await supervisor.chat("What is the capital of France?", temperature=0)
    assert "Paris" in reply.content
    assert reply.finish_reason == "stop"
