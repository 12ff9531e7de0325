"""Llama 3: `{"name": "f", "parameters": {"k": 1}}` as the whole reply."""

from prism.schemas import Schema
from prism.text.calls.json_style import JsonCalls
from prism.text.grammars import Rules
from prism.text.scanner import BLANKS, Reading


class LlamaCalls(JsonCalls):
    name, opener, closer = "llama", "<|python_tag|>", ""

    def _accepts(self, name: str) -> bool:
        return name in self._functions  # any other JSON is an answer

    def _read_call(self) -> Reading[None]:
        yield from self._scan.skip(BLANKS + ";" * bool(self.calls))
        yield from self._scan.takes(self.opener)
        yield from self._read_object()

    def _read_reply(self) -> Reading[None]:
        while (yield from self._attempt()) and not self.finished:
            if (yield from self._scan.skip()) != ";":
                break
        if not self.finished:
            yield from self._scan.until([], self._say)

    @classmethod
    def body(cls, rules: Rules, name: str, parameters: Schema) -> str:
        return cls._object(rules, name, "parameters", parameters)

    @classmethod
    def grammar(cls, rules: Rules, bodies: str, *, prose: bool) -> str:
        return bodies + r" | /[^{ \t\r\n](?s:.*)/" * prose
