"""Where a pass spends its time, by kernel: python -m bench.steps MODEL --tokens 192"""

import time
from collections import Counter
from pathlib import Path

import cyclopts

from bench.speed import find_model
from prism.generation.model import load_model
from prism.generation.preparation import prepare_model
from prism.kernels.cpu.team import Schedule
from prism.options.supervisor import SupervisorConfig
from prism.weights.file import ModelFile
from prism.weights.locate import locate


def main(model: str, *, tokens: int = 1, start: int = 256, threads: int = 2, rounds: int = 7) -> None:
    """Run each kernel's steps alone, at position `start`, and print the best of the rounds."""
    with ModelFile(Path(locate(find_model(model), None, lambda _: None))) as file:
        prepared = prepare_model(file, SupervisorConfig(threads=threads, speculation="off"))
        loaded = load_model(prepared, start + tokens)
    program, team = loaded.program, loaded.device.team
    for first in range(0, start, program.chunk):
        program.forward([100] * min(program.chunk, start - first), first, lambda: threads, logits=False)
    program.forward(list(range(100, 100 + tokens)), start, lambda: threads, logits=True)
    steps, seconds = program.lowered(tokens).schedule.steps, Counter()
    for name in ["whole pass", *{step.kernel.write.__name__ for step in steps}]:
        schedule = Schedule(
            team.compiler, [step for step in steps if name in ("whole pass", step.kernel.write.__name__)]
        )
        for _ in range(rounds):
            began = time.perf_counter()
            team.run(schedule, lambda: threads, tokens, start)
            seconds[name] = min(seconds[name] or 1e9, time.perf_counter() - began)
    for name, spent in seconds.most_common():
        print(f"{name:12} {1000 * spent:9.3f} ms {spent / seconds['whole pass']:7.1%}")
    print(f"{tokens / seconds['whole pass']:.1f} tokens/s")


if __name__ == "__main__":
    cyclopts.run(main)
