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


def _parsed(text: str) -> Markdown:
    """Links show their address, and HTML stays text, where rich would hide the one and drop the other."""
    document = Markdown("", hyperlinks=False)
    document.parsed = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"]).parse(text)
    for token in document.parsed:
        for child in token.children or ():
            child.type = "hardbreak" if child.type == "softbreak" else child.type  # a model means its line breaks
    return document


class _Page:
    """Whole blocks are printed once. Only the block being written is drawn again."""

    def __init__(self, live: Live) -> None:
        self._live, self._text, self._next_draw = live, "", 0.0

    def _lines(self, text: str) -> list[list[Segment]]:
        lines = self._live.console.render_lines(_parsed(text), pad=False)
        # Made harmless after parsing too, since Markdown can spell a control character as an entity.
        lines = [[Segment(harmless(segment.text), segment.style) for segment in line] for line in lines]
        return lines[1:] if lines and not any(segment.text for segment in lines[0]) else lines

    def _joined(self, lines: list[list[Segment]]) -> Segments:
        return Segments([segment for line in lines for segment in (*line, Segment.line())])

    def write(self, text: str) -> None:
        self._text += harmless(text)
        if (began := time.monotonic()) < self._next_draw:
            return
        whole_lines = self._text[: self._text.rfind("\n") + 1]
        starts = [token.map[0] for token in _parsed(whole_lines).parsed if token.level == 0 and token.map]
        if len(starts) > 1:
            *done, self._text = self._text.split("\n", starts[-1])
            self._live.update("")
            self._live.console.print(self._joined([*self._lines("\n".join(done)), []]))
        self._live.update(self._joined(self._lines(self._text)[2 - max(3, self._live.console.height) :]), refresh=True)
        # A long block takes long to draw, so it is drawn less often.
        self._next_draw = began + max(_REDRAW_SECONDS, 20 * (time.monotonic() - began))

    def finish(self) -> None:
        self._live.stop()
        self._live.console.print(self._joined(self._lines(self._text)))


@contextmanager
def rendering_markdown() -> Iterator[Callable[[str], None]]:
    with Live(
        console=Console(), auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as live:
        page = _Page(live)
        try:
            yield page.write
        finally:
            page.finish()
