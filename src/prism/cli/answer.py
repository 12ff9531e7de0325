"""Show one streamed reply: the content on stdout, and everything else on stderr."""

import sys

from prism.actors.stream import Stream
from prism.cli.terminal import harmless, note, stderr
from prism.replies import ReasoningDelta, Reply, TextDelta


def _summary(reply: Reply) -> str:
    stats, ending = reply.stats, {"length": "; cut off by the token limit", "cancelled": "; stopped"}
    return (
        f"{stats.generated_tokens} tokens at {stats.decode_tok_s:.1f} tokens/s; "
        f"prompt of {stats.prompt_tokens} ({stats.cached_tokens} cached) at {stats.prefill_tok_s:.1f} tokens/s"
        f"{ending.get(reply.finish_reason, '')}"
    )


async def show(events: Stream) -> None:
    on_terminal, thinking, last = sys.stdout.isatty(), False, "\n"
    try:
        async for event in events:
            if not isinstance(event, TextDelta | ReasoningDelta):
                continue
            if thinking and isinstance(event, TextDelta):
                stderr.print("\n")
            if thinking := not isinstance(event, TextDelta):
                stderr.print(harmless(event.text), style="dim", end="")
            else:
                print(harmless(last := event.text) if on_terminal else (last := event.text), end="", flush=True)
    finally:
        if thinking:
            stderr.print()
        if not last.endswith("\n"):
            print(flush=True)
    note(_summary(events.reply))
