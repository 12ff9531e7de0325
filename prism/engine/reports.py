"""What an engine says of its model and of its last turn. The C library gives both as JSON."""

from typing import Literal

import msgspec

from prism.replies import Stats
from prism.status import Info

_FAMILIES = {"qwen": "Qwen", "gemma3": "Gemma3", "gemma4": "Gemma4"}
_GUESSERS = {"draft": "Drafter", "mtp": "Mtp", "lookup": "Lookup"}


class EngineInfo(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    model_type: str
    family: str
    layers: int
    hidden_size: int
    vocab_size: int
    quant: str
    format: Literal["gguf"] = "gguf"
    checkpoint_bytes: int
    streamed_bytes: int
    device: str
    threads: int
    mmap: bool = False
    speculative: str
    load_secs: float
    coreml: None = None
    actor_pid: int

    @classmethod
    def of(cls, info: Info, actor_pid: int) -> "EngineInfo":
        return cls(
            path=info.path,
            model_type=info.architecture,
            family=next((name for start, name in _FAMILIES.items() if info.architecture.startswith(start)), "Llama"),
            layers=info.layers,
            hidden_size=info.hidden_size,
            vocab_size=info.vocab_size,
            quant=info.quant,
            checkpoint_bytes=info.file_bytes,
            streamed_bytes=info.weight_bytes,
            device="cpu" if info.device == "cpu" else info.kernels,
            threads=info.threads,
            speculative=next((name for source, name in _GUESSERS.items() if source in info.speculation), "None"),
            load_secs=info.load_secs,
            actor_pid=actor_pid,
        )


class EngineStats(msgspec.Struct, frozen=True, kw_only=True):
    prompt_tokens: int = 0  # of this turn alone
    prefill_secs: float = 0.0
    prefill_tok_s: float = 0.0
    generated_tokens: int = 0
    decode_secs: float = 0.0
    decode_tok_s: float = 0.0
    forwards: int = 0
    drafted: int = 0
    accepted: int = 0
    acceptance: float = 0.0
    context_tokens: int = 0

    @classmethod
    def of(cls, stats: Stats, new_tokens: int) -> "EngineStats":
        return msgspec.structs.replace(
            msgspec.convert(stats, cls, from_attributes=True),
            prompt_tokens=new_tokens,
            prefill_tok_s=new_tokens / max(stats.prefill_secs, 1e-9),
            decode_tok_s=stats.generated_tokens / max(stats.decode_secs, 1e-9),
        )
