import json
import subprocess

import pytest

from tests.cli.test_chat import PRISM

SHORT = ["--prompt-tokens", "40", "--generate", "8", "--sessions", "3", "--rounds", "2"]


def test_it_reports_rates_beside_the_memory_limit(tiny):
    report = json.loads(
        subprocess.run([PRISM, "bench", tiny, *SHORT, "--json"], capture_output=True, check=True).stdout
    )
    assert {name: len(rates) for name, rates in report["tokens_per_second"].items()} == {
        "prompt": 2,
        "generation": 2,
        "sessions": 2,
    }
    # Two float32 layers, and an output matrix that is padded to whole panels. The embedding is only looked up.
    assert report["bandwidth"] / report["limit"] == pytest.approx(4 * 128 * (2 * (3 * 128 + 3 * 256) + 261), rel=0.03)
    refused = subprocess.run([PRISM, "bench", tiny, "--context", "100"], capture_output=True, check=False)
    assert refused.returncode == 2 and b"context of 513" in refused.stderr
