"""Show one streamed reply: the content on stdout, and everything else on stderr."""

import sys
from contextlib import ExitStack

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


async def show(events: Stream, *, markdown: bool) -> None:
    """`markdown` applies on a terminal. A pipe gets the content as it is."""
    on_terminal, thinking, last = sys.stdout.isatty(), False, "\n"

    def write_plainly(text: str) -> None:
        nonlocal last
        print(harmless(last := text) if on_terminal else (last := text), end="", flush=True)

    if markdown := markdown and on_terminal:
        from prism.cli.markdown import rendering_markdown  # a pipe need not wait for these imports

    try:
        with ExitStack() as stack:
            write = None
            async for event in events:
                if isinstance(event, ReasoningDelta):
                    thinking = True
                    stderr.print(harmless(event.text), style="dim", end="")
                elif isinstance(event, TextDelta):
                    if thinking:
                        stderr.print("\n")
                    if write is None:
                        write = stack.enter_context(rendering_markdown()) if markdown else write_plainly
                    thinking = False
                    write(event.text)
    finally:
        if thinking:
            stderr.print()
        if not last.endswith("\n"):
            print(flush=True)
    note(_summary(events.reply))
