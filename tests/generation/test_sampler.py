import numpy as np
import pytest

from prism import Sampling, SessionFault
from prism.generation.sampler import Sampler
from prism.kernels.cpu.sampling import Scores
from tests.support.reference import new_team

SIZE = 40_003
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1}


@pytest.fixture(scope="module")
def scores():
    return Scores(new_team(), SIZE)


def sampler(scores, **settings):
    return Sampler(scores, Sampling(**NEUTRAL | settings), np.random.default_rng(0), lambda: 2)


def chances(logits, temperature, top_k, top_p, min_p=0):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((np.float64(logits[order]) - logits.max()) / temperature)
    kept = (np.cumsum(weights) - weights < top_p * weights.sum()) & (weights >= min_p)
    result = np.zeros(len(logits))
    result[order[kept]] = weights[kept] / weights[kept].sum()
    return result


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.4},
        {"top_k": 5},
        {"top_k": 1000, "temperature": 2},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"top_k": 9, "top_p": 0.8, "min_p": 0.1, "temperature": 1.5},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(scores, settings):
    random = np.random.default_rng(1)
    logits = random.normal(-12, 1, SIZE).astype(np.float32)
    logits[[SIZE - 1, 0, 127, 128, 129, 33_000, 20_000, 7]] = [3, 2.5, 2, 2, 1.5, 1, 0, -1]
    chooser, draws = sampler(scores, **settings), 3000
    counts = np.bincount([chooser.choose(logits, []) for _ in range(draws)], minlength=SIZE)
    expected = chances(logits, **NEUTRAL | settings) * draws
    assert not counts[expected == 0].any()
    common = expected > 5
    assert (np.abs(counts - expected)[common] < 4.5 * np.sqrt(expected[common])).all()


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e-20}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}], ids=str
)
def test_extremes_are_greedy(scores, settings):
    logits = np.random.default_rng(2).normal(size=SIZE).astype(np.float32)
    assert sampler(scores, **settings).choose(logits, []) == logits.argmax()


def test_no_temperature_reaches_the_padding(scores):
    chooser = sampler(scores, temperature=3e38)
    assert max(chooser.choose(np.zeros(SIZE, np.float32), []) for _ in range(3000)) < SIZE


def test_penalties(scores):
    logits = np.full(SIZE, -9, np.float32)
    logits[:3] = [4, 3, 0.9]

    def run(context, **settings):
        chooser = sampler(scores, temperature=0, **settings)
        return [chooser.choose(logits, context) for _ in range(6)]

    assert run([0], presence_penalty=2) == [0, 1, 0, 0, 0, 0]
    assert run([0], frequency_penalty=1.5) == [0, 1, 0, 1, 0, 2]
    assert run([0, 0, 5], repeat_penalty=1.4) == [1] * 6
    assert run([0, 0, 5], repeat_penalty=1.4, repeat_last_n=1) == [0] * 6


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_one_bad_logit_is_a_fault(scores, poison):
    logits = np.zeros(SIZE, np.float32)
    logits[35_001] = poison
    with pytest.raises(SessionFault, match="non-finite"):
        sampler(scores).choose(logits, [])
