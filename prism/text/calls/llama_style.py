"""Llama 3: `{"name": "f", "parameters": {"k": 1}}` as the whole reply."""

from prism.schemas import Schema
from prism.text.calls.json_style import JsonCalls
from prism.text.grammars import Rules
from prism.text.scanner import BLANKS, Reading


class LlamaCalls(JsonCalls):
    """Calls as bare JSON objects, with semicolons between them."""

    name = "llama"
    opener = "<|python_tag|>"
    closer = ""

    def _accepts(self, name: str) -> bool:
        return name in self._functions  # any other JSON is an answer

    def _read_call(self) -> Reading[None]:
        yield from self.scan.skip(BLANKS + ";" if self.calls else BLANKS)
        yield from self.scan.takes(self.opener)
        yield from self._read_object()

    def _read_reply(self) -> Reading[None]:
        while (yield from self._attempt(self._read_call())) and not self.finished:
            if (yield from self.scan.skip()) != ";":
                break
        if not self.finished:
            yield from self.scan.until([], self._add_content)

    @classmethod
    def body(cls, rules: Rules, name: str, parameters: Schema) -> str:
        """One object."""
        return cls._object(rules, name, "parameters", parameters)

    @classmethod
    def grammar(cls, rules: Rules, bodies: str, *, prose: bool) -> str:
        """One call, or with `prose` a text that does not start as a call does."""
        call = f"{rules.marker(cls.opener)}? {bodies}"
        if not prose:
            return call
        like_a_call = rf'/[ \t\r\n]*/ ("{{" | {rules.text(cls.opener)}) /(?s:.*)/'
        text = rules.rule(f"/(?s:.+)/ & ~({like_a_call})", form="T{}")
        return f"{call} | {text}"
