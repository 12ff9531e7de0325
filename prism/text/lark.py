"""Write a grammar in llguidance's dialect of Lark, a rule at a time."""

import json
from collections.abc import Iterable


class Lark:
    """A growing list of rules. Each method gives an expression for use in further rules."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._terminals: dict[str, str] = {}

    def reserve(self) -> int:
        """The number of a rule to be filled in later, so that it can name itself as `r` and that number."""
        self._lines.append("")
        return len(self._lines) - 1

    def rule(self, body: str, number: int | None = None, *, form: str = "r{}") -> str:
        """Define a rule. `form` is its name, with any attributes in brackets."""
        number = self.reserve() if number is None else number
        self._lines[number] = f"{form.format(number)}: {body}"
        return form.format(number).partition("[")[0]

    def terminal(self, body: str) -> str:
        """Define a regular expression. Equal ones share a name, which keeps the lexer small."""
        if body not in self._terminals:
            self._terminals[body] = self.rule(body, form="T{}")
        return self._terminals[body]

    def either(self, options: Iterable[str]) -> str:
        """Any one of these expressions."""
        return self.rule(" | ".join(options))

    def nothing(self) -> str:
        """An expression that no text matches."""
        return self.terminal('"a" & "b"')

    @staticmethod
    def text(text: str) -> str:
        """Exactly this text."""
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def grammar(self, start: str) -> str:
        """The whole grammar, whose sentences are those of `start`."""
        return "\n".join([f"start: {start}", *self._lines])
