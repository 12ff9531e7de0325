from itertools import pairwise
from types import SimpleNamespace

import numpy as np

from prism.kernels import operations as ops
from prism.kernels.cpu.division import divide, panel_range
from prism.kernels.cpu.lowbit.shuffles import ShuffleLayout
from prism.kernels.cpu.targets import AVX2
from prism.kernels.hoisting import with_last_hoisted
from prism.kernels.matrix import Levels
from prism.models.registry import describe
from prism.weights.file import ModelFile
from tests.support.tiny import Tiny


def test_shares_cover_every_panel_once_and_fit_the_batch_kernel():
    random = np.random.default_rng(0)
    layout = ShuffleLayout(AVX2, Levels((-1, 1), 128))
    for _ in range(500):
        rows, columns, threads = (int(2 ** random.uniform(low, high)) for low, high in [(0, 18), (7, 15), (0, 7)])
        panels = -(-rows // layout.panel_rows)
        matrix = SimpleNamespace(rows=rows, columns=columns)
        shares, in_a_round, fewest = divide(matrix, panels, layout.batch, threads, is_prompt=random.random() < 0.5)
        ranges = [panel_range(panels, number, shares, in_a_round) for number in range(shares)]
        assert (ranges[0][0], ranges[-1][1]) == (0, panels)
        assert all(first <= end == following for (first, end), (following, _) in pairwise(ranges))
        assert fewest <= shares
        assert -(-panels // fewest) * layout.panel_rows <= layout.batch.most_rows


def test_later_rounds_have_smaller_shares():
    assert [panel_range(60, number, 4, 2) for number in range(4)] == [(0, 20), (20, 40), (40, 50), (50, 60)]


def test_products_after_the_last_attention_see_only_the_wanted_rows(tmp_path):
    with ModelFile(Tiny().write(tmp_path / "model.gguf")) as file:
        plan = describe(file).plan

    def narrowed(plan):
        return [op.out.last_only for op in with_last_hoisted(plan).operations if isinstance(op, ops.Product)]

    assert narrowed(plan) == [False] * 10 + [True] * 5
    plan.hidden = next(op.x for op in plan.operations if isinstance(op, ops.Last))  # a drafter reads every row
    assert narrowed(plan) == [False] * 14 + [True]
