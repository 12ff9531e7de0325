"""The cost of a pass of a few rows, which speculation and light load use: python -m bench.rows"""

import math
import time

import cyclopts

from bench.speed import model_file
from bench.tables import heading, row
from tests.support.reference import load

COUNTS = (2, 3, 4, 6, 8, 10, 12, 15)


def main(*models: str, rounds: int = 7) -> None:
    """Every row gets logits, after 128 cached tokens. Each time is the best of the rounds, over that of one row."""
    heading("Model", "One row", *map(str, COUNTS))
    for model in models or [f"1.7B:{kind}" for kind in ("Q1_0", "PQ2_0", "Q4_K_M", "Q8_0")]:
        sequence = load(model_file(model), context=256)
        sequence.forward([100] * 128, 0, lambda: 2, logits=False)
        best = dict.fromkeys((1, *COUNTS), math.inf)
        for count in list(best) * rounds:
            began = time.perf_counter()
            sequence.check(list(range(100, 100 + count)), 128, lambda: 2)
            best[count] = min(best[count], time.perf_counter() - began)
        row(f"`{model}`", f"{1000 * best[1]:.1f} ms", *(f"{best[count] / best[1]:.2f}" for count in COUNTS))


if __name__ == "__main__":
    cyclopts.run(main)
