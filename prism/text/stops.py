"""Find the first of several strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, but holds back a tail that could begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False
        self.rest = ""  # what followed the stop string

    def feed(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        text = self.flush() + text
        # The match that ends first wins, as it would if characters came one at a time.
        if matches := [(text.index(stop) + len(stop), text.index(stop)) for stop in self._stops if stop in text]:
            end, start = min(matches)
            self.found = True
            self.rest = text[end:]
            return text[:start]
        safe = self.safe_length(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    @classmethod
    def safe_length(cls, text: str, stops: Sequence[str]) -> int:
        """How much of `text` is left without the longest tail that could begin one of `stops`."""
        return min((cls._partial_start(text, stop) for stop in stops), default=len(text))

    @staticmethod
    def _partial_start(text: str, stop: str) -> int:
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        return len(text) if start < 0 else start

    def flush(self) -> str:
        """Release what is held back."""
        text = self._held
        self._held = ""
        return text
