"""`prism info`"""

import json as jsonlib
from collections.abc import Mapping
from typing import Annotated

from prism.cli.flags import ABOVE_ZERO
from prism.cli.terminal import harmless, progress_bars
from prism.errors import ModelError


def _value_text(name: str, value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{kind} ({count} tensors)" for kind, count in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) and "bytes" in name:
        return f"{value / 2**20:,.1f} MiB" if value >= 2**20 else f"{value / 2**10:,.1f} KiB"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _print_facts(facts: Mapping[str, object]) -> None:
    for name, value in facts.items():
        if value is not None:
            label = name.replace("_bytes", "").replace("_", " ")
            print(harmless(f"{label:18} {_value_text(name, value)}"))


def info(
    model: str,
    *,
    sessions: Annotated[int, ABOVE_ZERO] = 1,
    context: Annotated[int | None, ABOVE_ZERO] = None,
    json: bool = False,
    cache_dir: str | None = None,
) -> None:
    """Describe a model from its header: what it is, what memory it takes, and whether it can run here.

    Parameters
    ----------
    model
        A .gguf file, a checkpoint folder, or a hub name that has been pulled.
    sessions
        How many sessions to count memory for.
    context
        The tokens in each of them. By default, the model's longest.
    json
        Write JSON.
    cache_dir
        Where downloads and converted models are.
    """
    from prism.generation.survey import survey
    from prism.weights.locate import locate, naming

    with naming(model):
        with progress_bars() as progress:
            path = locate(model, cache_dir, progress, hub="never")
        facts = survey(path, sessions, context)
    if json:
        print(jsonlib.dumps(facts, indent=2))
    else:
        _print_facts(facts)
    if not facts["can_run"]:
        raise ModelError(f"{model}: {facts['reason']}")
