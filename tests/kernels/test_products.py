import numpy as np
import pytest

from prism.kernels.cpu.program import CpuProgram
from prism.kernels.matrix import Matrix
from prism.kernels.plan import Plan
from prism.weights.formats import FORMATS, Q2_0_LEGACY
from tests.support.reference import last_logits, relative_error
from tests.support.tiny import KINDS, encode


def matrix(weights, kind):
    data, number, stored = encode(weights, kind)
    form = Q2_0_LEGACY if kind == "Q2_0_g128" else FORMATS[number]
    rows = data.view(np.uint8)
    return Matrix(
        *weights.shape, form.coding, lambda first, count: form.split(rows[first : first + count], count)
    ), stored


def program_for(team, inputs, weights=None):
    plan = Plan()
    x = plan.embed(inputs)
    plan.last(plan.product(weights, x) if weights else x)
    program = CpuProgram(plan, team)
    program.load(64)
    return program


@pytest.mark.parametrize("kind", KINDS)
def test_any_rows_and_batch_match_numpy_and_each_other(team, kind):
    random = np.random.default_rng(0)
    for rows, columns in [(1, 128), (37, 256), (301, 640)]:
        inputs, x = matrix(random.standard_t(3, (60, columns)), "F32")
        weights, dense = matrix(random.normal(size=(rows, columns)), kind)
        program = program_for(team, inputs, weights)
        alone = np.stack([last_logits(program, [token], threads=1) for token in range(60)])
        for batch in [*range(2, 14), 47, 48, 49, 60]:
            assert np.array_equal(last_logits(program, list(range(batch)), threads=3), alone[batch - 1])
        runs = x.reshape(-1, 32)
        unit = np.abs(runs).max(1, keepdims=True) / 127
        exact, int8 = x @ np.float64(dense).T, (np.rint(runs / unit) * unit).reshape(x.shape) @ np.float64(dense).T
        bound = 1e-6 if "F" in kind else relative_error(int8, exact) * (1.01 if kind == "Q8_0" or rows > 1 else 1.3)
        assert relative_error(alone, exact) < bound


@pytest.mark.parametrize("kind", KINDS)
def test_embedding_rows_are_exact(team, kind):
    table, dense = matrix(np.random.default_rng(1).normal(size=(131, 256)) * 1e-4, kind)
    program = program_for(team, table)
    assert np.array_equal([last_logits(program, [token]) for token in range(131)], dense)


@pytest.mark.parametrize("kind", ["Q1_0", "Q2_0", "PQ2_0", "Q8_0"])
def test_the_largest_sums_do_not_overflow(team, kind):
    """Weights that agree in sign with every activation, or with none, make each run's sum as large as it can be."""
    random = np.random.default_rng(2)
    sizes = np.concatenate([random.uniform(0.9, 1, (30, 128)), np.ones((1, 128)), np.eye(128)[:2] * 1e20])
    signs = np.where(np.arange(128) % 64 < 32, 1.0, -0.1)
    inputs, x = matrix(np.concatenate([sizes * np.sign(signs), np.zeros((1, 128))]), "F32")
    weights, dense = matrix(np.stack([signs, -signs]), kind)
    program = program_for(team, inputs, weights)
    for token, row in enumerate(x):
        expected = np.float64(dense) @ row
        assert np.abs(last_logits(program, [token]) - expected).max() <= 0.01 * np.abs(expected).max()


@pytest.mark.parametrize("kind", ["Q1_0", "PQ2_0", "Q8_0", "F16"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_rounding_activations_does_not_hide_bad_ones(team, kind, poison):
    x = np.ones((1, 256))
    x[0, 77] = poison
    program = program_for(team, matrix(x, "F32")[0], matrix(np.ones((3, 256)), kind)[0])
    assert not np.isfinite(last_logits(program, [0])).any()
