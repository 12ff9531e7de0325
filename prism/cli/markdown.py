"""Render Markdown on a terminal as it arrives."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, Segments

from prism.cli.terminal import harmless

_REDRAW_SECONDS = 0.05
_MAX_SHARE_OF_TIME = 0.05


def _parsed(text: str) -> Markdown:
    """Links show their address, and HTML stays text, where rich would hide the one and drop the other."""
    document = Markdown("", hyperlinks=False)
    document.parsed = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"]).parse(text)
    for token in document.parsed:
        for child in token.children or ():
            if child.type == "softbreak":  # a model means its line breaks
                child.type = "hardbreak"
    return document


def _joined(lines: list[list[Segment]]) -> Segments:
    return Segments([segment for line in lines for segment in (*line, Segment.line())])


class _StreamedMarkdown:
    """Whole blocks are printed once. Only the block being written is drawn again."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._unprinted = ""
        self._next_draw = 0.0

    def write(self, text: str) -> None:
        self._unprinted += harmless(text)
        began = time.monotonic()
        if began < self._next_draw:
            return
        self._print_whole_blocks()
        # Lines that have scrolled off the screen could not be drawn again.
        visible_lines = max(1, self._live.console.height - 2)
        self._live.update(_joined(self._lines(self._unprinted)[-visible_lines:]), refresh=True)
        # A long block takes long to draw, so it is drawn less often.
        drawing_seconds = time.monotonic() - began
        self._next_draw = began + max(_REDRAW_SECONDS, drawing_seconds / _MAX_SHARE_OF_TIME)

    def finish(self) -> None:
        self._live.stop()
        self._live.console.print(_joined(self._lines(self._unprinted)))

    def _print_whole_blocks(self) -> None:
        """A block is whole once the next has begun."""
        whole_lines = self._unprinted[: self._unprinted.rfind("\n") + 1]
        block_starts = [token.map[0] for token in _parsed(whole_lines).parsed if token.level == 0 and token.map]
        if len(block_starts) > 1:
            *finished, self._unprinted = self._unprinted.split("\n", block_starts[-1])
            lines = self._lines("\n".join(finished))
            self._live.update("")
            self._live.console.print(_joined([*lines, []]))

    def _lines(self, text: str) -> list[list[Segment]]:
        lines = self._live.console.render_lines(_parsed(text), pad=False)
        # Made harmless after parsing too, since Markdown can spell a control character as an entity.
        lines = [[Segment(harmless(segment.text), segment.style) for segment in line] for line in lines]
        starts_blank = lines and not any(segment.text for segment in lines[0])
        return lines[1:] if starts_blank else lines


@contextmanager
def rendering_markdown() -> Iterator[Callable[[str], None]]:
    """Give a function that takes the next piece of a Markdown text, and shows the text so far on stdout."""
    with Live(
        console=Console(), auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as live:
        document = _StreamedMarkdown(live)
        try:
            yield document.write
        finally:
            document.finish()
