"""Show one streamed reply: the content on stdout, and everything else on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from prism.actors.stream import Stream
from prism.cli.terminal import harmless, note, stderr
from prism.replies import ReasoningDelta, Reply, TextDelta

_ENDINGS = {"length": "; cut off by the token limit", "cancelled": "; stopped"}


def _summary(reply: Reply) -> str:
    stats = reply.stats
    return (
        f"{stats.generated_tokens} tokens at {stats.decode_tok_s:.1f} tokens/s; "
        f"prompt of {stats.prompt_tokens} ({stats.cached_tokens} cached) at {stats.prefill_tok_s:.1f} tokens/s"
        f"{_ENDINGS.get(reply.finish_reason, '')}"
    )


@contextmanager
def _writing_plain_text() -> Iterator[Callable[[str], None]]:
    on_terminal = sys.stdout.isatty()
    line_is_open = False

    def write(text: str) -> None:
        nonlocal line_is_open
        line_is_open = not text.endswith("\n")
        print(harmless(text) if on_terminal else text, end="", flush=True)

    try:
        yield write
    finally:
        if line_is_open:
            print(flush=True)


def _content_writer(*, markdown: bool) -> AbstractContextManager[Callable[[str], None]]:
    if markdown and sys.stdout.isatty():
        from prism.cli.markdown import rendering_markdown  # a pipe need not wait for these imports

        return rendering_markdown()
    return _writing_plain_text()


async def show_reply(events: Stream, *, markdown: bool) -> None:
    """Show a reply as it arrives, and then its speed. `markdown` applies on a terminal, and a pipe gets plain text."""
    content_writer = _content_writer(markdown=markdown)
    write_content = None
    in_reasoning = False
    with ExitStack() as stack:
        try:
            async for event in events:
                if isinstance(event, ReasoningDelta):
                    in_reasoning = True
                    stderr.print(harmless(event.text), style="dim", end="")
                elif isinstance(event, TextDelta):
                    if in_reasoning:
                        stderr.print("\n")
                        in_reasoning = False
                    if write_content is None:  # not sooner, or its redrawing would erase the reasoning
                        write_content = stack.enter_context(content_writer)
                    write_content(event.text)
        finally:
            if in_reasoning:
                stderr.print()
    note(_summary(events.reply))
