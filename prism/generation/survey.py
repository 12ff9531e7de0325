"""What a model's header says of it, and of the memory that it would take on the CPU."""

from collections import Counter
from pathlib import Path

from prism.errors import ModelError
from prism.generation.runtime import MOST_SNAPSHOTS, Runtime
from prism.kernels.plan import CACHE_BLOCK, cache_blocks
from prism.options.supervisor import SupervisorConfig
from prism.weights.file import ModelFile


def _needs(runtime: Runtime, sessions: int, context: int | None) -> dict[str, int]:
    program, model = runtime.program, runtime.model
    if (context := context or model.longest_context) > model.longest_context:
        raise ModelError(f"its longest context is {model.longest_context}")
    session = cache_blocks(context) * program.block_bytes + (1 + MOST_SNAPSHOTS) * program.state_bytes
    return {
        "layers": model.layers,
        "hidden_size": model.width,
        "vocab_size": runtime.vocabulary,
        "longest_context": model.longest_context,
        "weight_bytes": program.weight_bytes,
        "cache_bytes_per_token": program.block_bytes // CACHE_BLOCK,
        "state_bytes": program.state_bytes,
        "sessions": sessions,
        "context": context,
        "memory_bytes": program.weight_bytes + sessions * session,
        "spare_bytes": program.spare_memory(),
    }


def survey(path: Path, sessions: int, context: int | None) -> dict[str, object]:
    """A model can run if one short conversation fits. With less than `memory_bytes`, sessions wait for each other."""
    with ModelFile(path) as file:
        facts: dict[str, object] = {
            "path": str(path),
            "architecture": file.get("general.architecture", str),
            "types": dict(Counter(tensor.format.name for tensor in file.tensors.values()).most_common()),
            "file_bytes": file.size,
        }
        try:
            runtime = Runtime(file, SupervisorConfig(threads=1))
            facts |= (needs := _needs(runtime, sessions, context))
            runtime.context_within(needs["spare_bytes"])
        except ModelError as error:
            return facts | {"can_run": False, "reason": str(error)}
    return facts | {"can_run": True, "reason": None}
