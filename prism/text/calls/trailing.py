"""Find the calls at the end of reasoning that the model never closes, as Qwen 3.5 often does not."""

from prism.text.calls.parser import CallParser
from prism.text.scanner import Reading


class TrailingCalls:
    """Passes reasoning on, but holds back calls for as long as nothing else has followed them."""

    def __init__(self, parser: CallParser) -> None:
        """`parser` is a fresh one, and serves only to tell where calls end."""
        self._parser = parser
        self._scan = parser.scan
        self._released: list[str] = []
        self._held: list[str] = []
        self._reader = self._read()

    def feed(self, text: str) -> str:
        """The text that is now known to be reasoning."""
        return self._advance(text, last=False)

    def finish(self) -> tuple[str, str]:
        """The rest of the reasoning, and the text of the whole calls that follow it."""
        reasoning = self._advance("", last=True)
        return reasoning, "".join(self._held)

    def _advance(self, text: str, *, last: bool) -> str:
        self._scan.feed(text, last=last)
        next(self._reader, None)
        released = "".join(self._released)
        self._released.clear()
        return released

    def _release(self, text: str) -> None:
        self._released += [*self._held, text]
        self._held.clear()

    def _read(self) -> Reading[None]:
        is_whole = False

        def read_block() -> Reading[None]:
            nonlocal is_whole
            is_whole = yield from self._parser.read_block()
            yield from self._scan.skip()

        while (yield from self._scan.until(self._parser.openers, self._release)):
            block = yield from self._scan.recording(read_block())
            if is_whole:
                self._held.append(block)
            else:
                self._release(block)
