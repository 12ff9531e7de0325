"""`prism info`"""

import json as jsonlib
from typing import Annotated

from cyclopts import Parameter, validators

from prism.cli.terminal import harmless, progress_bars
from prism.errors import ModelError

Positive = Parameter(validator=validators.Number(gt=0))


def _shown(name: str, value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{kind} ({count} tensors)" for kind, count in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) and "bytes" in name:
        return f"{value / 2**20:,.1f} MiB" if value >= 2**20 else f"{value / 2**10:,.1f} KiB"
    return f"{value:,}" if isinstance(value, int) else str(value)


def info(
    model: str,
    *,
    sessions: Annotated[int, Positive] = 1,
    context: Annotated[int | None, Positive] = None,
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
        for name, value in facts.items():
            if value is not None:
                print(harmless(f"{name.replace('_bytes', '').replace('_', ' '):18} {_shown(name, value)}"))
    if not facts["can_run"]:
        raise ModelError(f"{model}: {facts['reason']}")
