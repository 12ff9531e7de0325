from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from prism.kernels.cpu.program import CpuProgram
from prism.kernels.matrix import Blocks, Floats, Integers, Levels, Matrix
from prism.kernels.plan import Plan
from prism.weights.formats import FORMATS, Q2_0_LEGACY
from tests.support.reference import last_logits, relative_error
from tests.support.sequences import load_program
from tests.support.tiny import KINDS, RANDOM, encode


def packed_matrix(data, form, columns):
    rows = data.view(np.uint8).reshape(-1, form.size(columns))
    return form.matrix(len(rows), columns, lambda start, size: rows.ravel()[start : start + size])


def matrix(weights, kind):
    data, number, stored = encode(weights, kind)
    return packed_matrix(data, Q2_0_LEGACY if kind == "Q2_0_g128" else FORMATS[number], weights.shape[1]), stored


def program_for(team, inputs, weights=None):
    plan = Plan()
    x = plan.embed(inputs)
    plan.last(plan.product(weights, x) if weights else x)
    return load_program(CpuProgram(plan, team), 64)[0]


def each_row(program, count, threads=3):
    """The results of the first tokens, from one pass."""
    return program.check(list(range(count)), 0, lambda: threads).copy()


@pytest.mark.parametrize("kind", [*KINDS, *RANDOM])
def test_any_rows_and_batch_match_numpy_and_each_other(team, kind):
    random = np.random.default_rng(0)
    for rows, columns in [(1, 256), (37, 512), (301, 768 if kind in RANDOM else 640)]:
        inputs, x = matrix(random.standard_t(3, (60, columns)), "F32")
        weights, dense = matrix(random.normal(size=(rows, columns)), kind)
        program = program_for(team, inputs, weights)
        alone = np.stack([last_logits(program, [token], threads=1) for token in range(60)])
        for batch in [*range(2, 21), 26, 47, 48, 49, 52, 60]:
            assert np.array_equal(each_row(program, batch), alone[:batch]), batch
        # Where a type's factors are applied as integers, a whole group shares a unit, as it does in llama.cpp.
        shares_unit = isinstance(weights.coding, Integers) and not team.compiler.target.byte_quads
        runs = x.reshape(-1, weights.coding.group if shares_unit else 32)
        unit = np.abs(runs).max(1, keepdims=True) / 127
        exact, int8 = x @ np.float64(dense).T, (np.rint(runs / unit) * unit).reshape(x.shape) @ np.float64(dense).T
        bound = (
            1e-6 if isinstance(weights.coding, Floats) else relative_error(int8, exact) * (1.01 if rows > 1 else 1.3)
        )
        assert relative_error(alone, exact) < bound


@pytest.mark.parametrize("kind", ["Q1_0", "PTQ1_0", "Q4_0"])
def test_a_matrix_with_more_rows_than_one_item_holds(team, kind):
    random = np.random.default_rng(4)
    inputs = matrix(random.normal(size=(16, 256)), "F32")[0]
    program = program_for(team, inputs, matrix(random.normal(size=(12_345, 256)), kind)[0])
    assert np.array_equal(each_row(program, 16), [last_logits(program, [token]) for token in range(16)])


@pytest.mark.parametrize("kind", [*KINDS, *RANDOM])
def test_embedding_rows_are_exact_and_weights_stay_packed(team, kind):
    table, dense = matrix(np.random.default_rng(1).normal(size=(131, 512)) * (1 if kind in RANDOM else 1e-4), kind)
    program = program_for(team, table)
    assert np.array_equal([last_logits(program, [token]) for token in range(131)], dense)
    store = program.program.store
    _, groups, group_bytes = store.shape(table)
    allowed = 1.1 if isinstance(table.coding, Levels) else 1.5
    assert groups * group_bytes / store.layout(table).panel_rows <= allowed * encode(dense, kind)[0].shape[1]


def test_a_type_with_no_kernel_is_widened(team):
    kind = GGMLQuantizationType.NVFP4
    data = np.random.default_rng(5).integers(0, 127, (3, 4 * 36), np.uint8)
    program = program_for(team, packed_matrix(data, FORMATS[kind], 256))
    assert np.array_equal([last_logits(program, [row]) for row in range(3)], np.float16(quants.dequantize(data, kind)))


def test_mxfp4_keeps_scales_that_no_half_float_holds(team):
    kind = GGMLQuantizationType.MXFP4
    data = np.random.default_rng(6).integers(0, 256, (250, 17), np.uint8)
    data[:, 0] = range(250)
    program = program_for(team, packed_matrix(data, FORMATS[kind], 32))
    assert np.array_equal([last_logits(program, [row]) for row in range(250)], quants.dequantize(data, kind))


@pytest.mark.parametrize("kind", ["Q1_0", "Q2_0", "PQ2_0", "PTQ1_0", "Q8_0"])
def test_the_largest_sums_do_not_overflow(team, kind):
    """Weights that agree in sign with every activation, or with none, make each run's sum as large as it can be."""
    random = np.random.default_rng(2)
    sizes = np.concatenate([random.uniform(0.9, 1, (30, 128)), np.ones((1, 128)), np.eye(128)[:2] * 1e20])
    signs = np.where(np.arange(128) % 64 < 32, 1.0, -0.3 if kind == "PTQ1_0" else -0.1)
    inputs, x = matrix(np.concatenate([sizes * np.sign(signs), np.zeros((1, 128))]), "F32")
    weights, dense = matrix(np.stack([signs, -signs]), kind)
    program = program_for(team, inputs, weights)
    together = each_row(program, len(x))
    for token, row in enumerate(x):
        expected = np.float64(dense) @ row
        assert np.abs(together[token] - expected).max() <= 0.01 * np.abs(expected).max()
        assert np.array_equal(last_logits(program, [token]), together[token])


@pytest.mark.parametrize("kind", [kind for kind in RANDOM if not kind.startswith("TQ")])
def test_the_largest_codes_do_not_overflow(team, kind):
    """Every code has its lowest or its highest level, in words that no file need be able to hold."""
    coding = FORMATS[GGMLQuantizationType[kind]].coding
    coding = replace(coding, minimum=False, factors="bytes", bfloat=False)
    groups = 256 // coding.group
    inputs = matrix(np.ones((8, 256)) * np.tile([[1], [-1]], (4, 1)), "F32")[0]
    for level in (min(coding.levels), max(coding.levels)):
        number = coding.levels.index(level)
        run = []
        for bits in coding.planes:
            run += [number % 2**bits * (255 // (2**bits - 1))] * 4 * bits
            number >>= bits
        group = run * coding.runs + [1] * (coding.parts // 4 * 4)
        blocks = Blocks(np.tile(np.uint8(group), (1, groups, 1)), np.ones((1, groups), np.float16))
        program = program_for(team, inputs, Matrix(1, 256, coding, lambda *_, blocks=blocks: blocks))
        assert each_row(program, 8).ravel() == pytest.approx(np.tile([256, -256], 4) * level * coding.unit, 1e-5)


def two_bit_matrix(codes, scales):
    """Q2_0, in groups of 64."""
    packed = (codes.reshape(len(codes), -1, 16, 4) << np.arange(0, 8, 2)).sum(-1).astype(np.uint8)
    data = np.concatenate([np.float16(scales)[..., None].view(np.uint8), packed], -1)
    return packed_matrix(data, FORMATS[42], codes.shape[1]), (codes - 1) * np.float16(scales).repeat(64, 1)


@pytest.mark.parametrize("has_fourth_code", [False, True])
@pytest.mark.parametrize("has_own_scale", [False, True])
def test_two_bit_weights_are_tightened_only_if_every_block_allows_it(team, has_fourth_code, has_own_scale):
    random = np.random.default_rng(7)
    codes = random.integers(0, 3, (5000, 256))
    scales = random.uniform(0.5, 1, (5000, 2)).repeat(2, 1)
    codes[-1, -1] = 3 if has_fourth_code else 2
    scales[-1, -1] *= 2 if has_own_scale else 1
    table, dense = two_bit_matrix(codes, scales)
    program = program_for(team, table)
    coding = program.program.store.stored(table).coding
    assert (coding.ternary, coding.group) == (not has_fourth_code, 64 if has_own_scale else 128)
    assert np.array_equal([last_logits(program, [row]) for row in (0, 4999)], dense[[0, 4999]])

    inputs, x = matrix(random.normal(size=(17, 256)), "F32")
    program = program_for(team, inputs, table)
    together = each_row(program, 17)
    assert relative_error(together, x @ dense.T) < 0.006
    assert np.array_equal(together, [last_logits(program, [token]) for token in range(17)])


def ternary_packings(weights):
    """The same levels and scales in every format that can hold them."""
    scales = np.abs(weights).reshape(len(weights), -1, 256).max(-1).repeat(256, 1).astype(np.float16)
    ternary = np.rint(weights / scales) * np.float32(scales)
    for kind in ("TQ1_0", "TQ2_0"):
        yield int(GGMLQuantizationType[kind]), quants.quantize(np.float32(ternary), GGMLQuantizationType[kind])
    yield 143, encode(ternary, "PTQ1_0")[0].view(np.uint8)
    codes = ((np.sign(ternary).astype(int) + 1).reshape(len(weights), -1, 4) << np.arange(0, 8, 2)).sum(-1)
    for number, group in [(42, 64), (142, 128)]:
        fields = (
            np.ascontiguousarray(scales[:, ::group])[..., None].view(np.uint8),
            np.uint8(codes).reshape(len(codes), -1, group // 4),
        )
        yield number, np.concatenate(fields, -1).reshape(len(codes), -1)


def test_packings_of_the_same_ternary_weights_give_the_same_bits(team):
    random, results = np.random.default_rng(3), set()
    inputs = matrix(random.standard_t(3, (1, 512)), "F32")[0]
    for number, data in ternary_packings(random.uniform(-1, 1, (70, 512))):
        weights = packed_matrix(data, FORMATS[number], 512)
        results.add(last_logits(program_for(team, inputs, weights), [0]).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("kind", ["Q1_0", "PQ2_0", "Q8_0", "Q4_K", "F16"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_rounding_activations_does_not_hide_bad_ones(team, kind, poison):
    x = np.ones((16, 256))
    x[0, 77] = poison
    program = program_for(team, matrix(x, "F32")[0], matrix(np.ones((3, 256)), kind)[0])
    assert not np.isfinite(last_logits(program, [0])).any()
    assert np.isfinite(each_row(program, 16)).tolist() == [[False] * 3] + [[True] * 3] * 15
