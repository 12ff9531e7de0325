"""From a command to its first token, and the cost of sampling: python -m bench.startup"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cyclopts
import numpy as np

from bench.speed import find_model
from prism.generation.sampler import Sampler
from prism.kernels.cpu.compiler import Compiler
from prism.kernels.cpu.sampling import Scores
from prism.kernels.cpu.targets import choose_target
from prism.kernels.cpu.team import Team
from prism.options.sampling import Sampling
from prism.storage import cache_root

IMPORT = "import time; began = time.perf_counter(); import prism; print(time.perf_counter() - began)"


def first_token(model: str, cache: str) -> float:
    command = [Path(sys.executable).with_name("prism"), "chat", model, "--prompt", "Hi", "--max-tokens", "4"]
    began = time.perf_counter()
    with subprocess.Popen([*command, "--cache-dir", cache], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as chat:
        assert chat.stdout.read(1)
        seconds = time.perf_counter() - began
        chat.stdout.read()
    return seconds


def sampling(settings: Sampling, size: int = 248_320) -> float:
    """With logits that fall off as a language model's do."""
    random, scores = (
        np.random.default_rng(0),
        Scores(Team(Compiler(choose_target(), cache_root() / "kernels"), 2), size),
    )
    logits = random.permutation(-1.5 * np.log(np.arange(1, size + 1))).astype(np.float32)
    sampler, context, seconds = Sampler(scores, settings, random, lambda: 2), list(range(1000)), []
    for _ in range(300):
        began = time.perf_counter()
        context.append(sampler.choose(logits, context))
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def main(model: str = "1.7B:Q1_0") -> None:
    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(7)]
    print(f"import prism: {1000 * statistics.median(imports):.0f} ms")
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (first_token(find_model(model), cache) for _ in range(6))
    print(f"first token: {cold:.1f} s cold, then {statistics.median(warm):.2f} s (at most {max(warm):.2f})")
    for top_k in (40, 0):
        settings = Sampling(top_k=top_k, repeat_penalty=1.1, presence_penalty=0.5, frequency_penalty=0.1)
        print(f"sampling with top-p, penalties and top_k={top_k}: {1e6 * sampling(settings):.0f} µs")


if __name__ == "__main__":
    cyclopts.run(main)
