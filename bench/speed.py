"""Prompt, generation and multi-session rates against llama.cpp, in turn and at equal threads: python -m bench.speed"""

import functools
import statistics
from pathlib import Path

import anyio
import cyclopts

import prism
from bench import llama_cpp
from bench.models import random_model
from bench.shapes import SHAPES
from bench.tables import spread
from prism.bench.rates import shared_rate, single_rates
from prism.weights.locate import locate

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED_PROMPT, SHARED_REPLY = 16, 32
_TERNARY = ("Q2_0", "PQ2_0", "PTQ1_0")


def find_model(name: str) -> str:
    """`SHAPE:TYPE` is a random model. Anything else goes to Prism as it is."""
    return str(random_model(*name.split(":"))) if name.partition(":")[0] in SHAPES else name


def model_file(name: str) -> Path:
    """The GGUF file of any model, downloaded and converted if need be."""
    return locate(find_model(name), None, lambda _: None)


def peer_model(name: str, path: str) -> Path:
    """llama.cpp's only fast ternary type is TQ2_0."""
    shape, _, kind = name.partition(":")
    return random_model(shape, "TQ2_0") if shape in SHAPES and kind in _TERNARY else Path(path)


@functools.cache
def peer_rates(path: Path, threads: int, prompt: int, generate: int, sessions: int, device: str, round: int) -> list:
    """Models that have the same peer share its rounds."""
    rates = [*llama_cpp.rates(path, threads, prompt, generate, device)]
    if sessions:
        rates.append(llama_cpp.batched_rate(path, threads, sessions, SHARED_PROMPT, SHARED_REPLY, device))
    return rates


def compared(ours: list[float], theirs: list[float]) -> list[str]:
    if not theirs:
        return [spread(ours), "", ""]
    return [spread(ours), spread(theirs), f"{statistics.median(ours) / statistics.median(theirs):.2f}x"]


async def compare(name: str, prompt: int, generate: int, sessions: int, rounds: int, peer: bool, **options) -> str:
    ours, theirs = [], []
    async with prism.Supervisor(
        find_model(name), speculation="off", max_sessions=sessions + 1, **options
    ) as supervisor:
        info = supervisor.info
        for number in range(rounds):
            if peer:
                sizes = info.threads, prompt, generate, sessions
                theirs.append(peer_rates(peer_model(name, info.path), *sizes, info.device, number))
            ours.append([*await single_rates(supervisor, prompt, generate)])
            if sessions:
                ours[-1].append(await shared_rate(supervisor, sessions, SHARED_PROMPT, SHARED_REPLY))
    columns = (compared([row[at] for row in ours], [row[at] for row in theirs]) for at in range(len(ours[0])))
    return f"| `{name}` | {' | '.join(cell for cells in columns for cell in cells)} |"


def main(
    *models: str,
    device: str = "cpu",
    threads: int | None = None,
    prompt: int = 512,
    generate: int = 128,
    sessions: int = 16,
    rounds: int = 3,
    peer: bool = True,
) -> None:
    """Print tokens a second as the median (least-most) of the rounds. A model is SHAPE:TYPE, or what Prism takes."""
    titles = ["Prompt", "Generation", *[f"{sessions} sessions"] * bool(sessions)]
    print(f"| Model | {' | '.join(f'{title}: Prism | llama.cpp | Ratio' for title in titles)} |")
    print("|---" * (1 + 3 * len(titles)) + "|")
    for name in models or ("1.7B:Q1_0", "8B:Q1_0", SMOLLM):
        row = functools.partial(compare, name, prompt, generate, sessions, rounds, peer, threads=threads, device=device)
        print(anyio.run(row), flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
