"""What an engine says of its model and of its last turn. The C library gives both as JSON."""

from typing import Literal

import msgspec

from prism.replies import Stats
from prism.status import Info

_FAMILIES = {"qwen": "Qwen", "gemma3": "Gemma3", "gemma4": "Gemma4"}
_SPECULATION_NAMES = {"draft": "Drafter", "mtp": "Mtp", "lookup": "Lookup"}
_SHORTEST_SECONDS = 1e-9  # keeps a rate finite


def _family(architecture: str) -> str:
    for prefix, family in _FAMILIES.items():
        if architecture.startswith(prefix):
            return family
    return "Llama"


def _speculation_name(info: Info) -> str:
    for source, name in _SPECULATION_NAMES.items():
        if source in info.speculation:
            return name
    return "None"


class EngineInfo(msgspec.Struct, frozen=True, kw_only=True):
    """The facts about an engine's model, under the names that the embedding API gives them."""

    path: str
    """The GGUF file."""
    model_type: str
    """The architecture, as GGUF names it."""
    family: str
    """One of `Qwen`, `Gemma3`, `Gemma4` and `Llama`."""
    layers: int
    """The number of layers."""
    hidden_size: int
    """The width of the hidden state."""
    vocab_size: int
    """The number of tokens in the vocabulary."""
    quant: str
    """The type that holds the most weights."""
    format: Literal["gguf"] = "gguf"
    """The file's format, which is always GGUF."""
    checkpoint_bytes: int
    """The size of the file."""
    streamed_bytes: int
    """The size of the weights in memory, which is the most that one token reads."""
    device: str
    """`cpu`, or the GPU's name."""
    threads: int
    """The number of cores in use."""
    mmap: bool = False
    """Whether the weights are mapped from the file, which they never are."""
    speculative: str
    """The main source of guesses at later tokens: the string `Drafter`, `Mtp`, `Lookup` or `None`."""
    load_secs: float
    """The time that loading took, including any download."""
    coreml: None = None
    """Always None, since Prism does not use Core ML."""
    actor_pid: int
    """The id of the process that runs the model. A reset or a fault replaces that process."""

    @classmethod
    def of(cls, info: Info, actor_pid: int) -> "EngineInfo":
        """Make it from a supervisor's `Info`."""
        return cls(
            path=info.path,
            model_type=info.architecture,
            family=_family(info.architecture),
            layers=info.layers,
            hidden_size=info.hidden_size,
            vocab_size=info.vocab_size,
            quant=info.quant,
            checkpoint_bytes=info.file_bytes,
            streamed_bytes=info.weight_bytes,
            device="cpu" if info.device == "cpu" else info.kernels,
            threads=info.threads,
            speculative=_speculation_name(info),
            load_secs=info.load_secs,
            actor_pid=actor_pid,
        )


class EngineStats(msgspec.Struct, frozen=True, kw_only=True):
    """The counts and times of one turn. All are zero before the first."""

    prompt_tokens: int = 0
    """The tokens that this turn added before its reply. Earlier turns do not count."""
    prefill_secs: float = 0.0
    """The time spent on computing them."""
    prefill_tok_s: float = 0.0
    """Those tokens for each second of that."""
    generated_tokens: int = 0
    """The tokens of the reply, without its end token."""
    decode_secs: float = 0.0
    """The time spent on generating."""
    decode_tok_s: float = 0.0
    """The generated tokens for each second of that."""
    forwards: int = 0
    """The passes of the model that generating took. With speculation, there may be fewer than tokens."""
    drafted: int = 0
    """The guesses at later tokens that were checked."""
    accepted: int = 0
    """Those of them that were right."""
    acceptance: float = 0.0
    """The share of the guesses that were right."""
    context_tokens: int = 0
    """The tokens in the whole conversation after this turn."""

    @classmethod
    def of(cls, stats: Stats, new_tokens: int) -> "EngineStats":
        """Make it from a reply's `Stats`, and the number of tokens that the turn added to the prompt."""
        return msgspec.structs.replace(
            msgspec.convert(stats, cls, from_attributes=True),
            prompt_tokens=new_tokens,
            prefill_tok_s=new_tokens / max(stats.prefill_secs, _SHORTEST_SECONDS),
            decode_tok_s=stats.generated_tokens / max(stats.decode_secs, _SHORTEST_SECONDS),
        )
