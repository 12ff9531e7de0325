"""Hermes, Qwen 3 and QwQ: `<tool_call>{"name": "f", "arguments": {"k": 1}}</tool_call>`"""

from prism.schemas import Schema
from prism.text.calls.parser import CallParser
from prism.text.grammars import Rules
from prism.text.literals import Normaliser, decoded, normalised
from prism.text.scanner import BLANKS, Reading, Sink


class JsonCalls(CallParser):
    name = "json"

    def _read_call(self) -> Reading[None]:
        self._scan.take(len(self.opener))
        yield from self._read_object()

    def _accepts(self, name: str) -> bool:
        return bool(name)

    def _copy_value(self, sink: Sink, normaliser: Normaliser) -> Reading[None]:
        """Up to the value's end, or to a closer that comes too soon."""
        scan = self._scan
        while character := (yield from scan.peek()):
            if not normaliser.quote:
                if not normaliser.closers and character in ",}":
                    break
                if character == "<" and self.closer and (yield from scan.sees(self.closer)):
                    break
            sink(normaliser.feed(scan.take()))
            if character in "}]'\"" and not normaliser.quote and not normaliser.closers:
                break

    def _read_value(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self._copy_value(pieces.append, normaliser := Normaliser())
        return "".join(pieces) + normaliser.finish()

    def _read_object(self) -> Reading[None]:
        scan, early, closers = self._scan, "", "}"
        yield from scan.skip()
        if not (yield from scan.takes("{")):
            return
        given = False  # whether the call's arguments have been sent
        while (yield from scan.skip(BLANKS + ",")) in ("'", '"'):
            key = decoded((yield from self._read_value()))
            if (yield from scan.skip()) != ":":
                break
            scan.take()
            is_arguments = key in ("arguments", "parameters") and not given
            if (yield from scan.skip()) == "{" and is_arguments and self._committed:
                (normaliser := Normaliser()).feed(scan.take())
                yield from self._copy_value(self._add, normaliser)
                reached_end = self._cut and not (yield from scan.peek())
                self._add(normaliser.finish(close=not reached_end))
                given, closers = True, ""
                continue
            value = yield from self._read_value()
            if key == "name" and not self._committed:
                if not isinstance(name := decoded(value), str) or not self._accepts(name := name.rstrip(BLANKS)):
                    return
                self._commit(name, early or "{")
                given, closers = bool(early), "" if early else "}"
            elif is_arguments and (arguments := self._as_object(value)):
                early = arguments
                if self._committed:
                    self._add(arguments[1:])
                    given, closers = True, ""
        if self._committed:
            self._close(closers, reached_end=not (yield from scan.peek()))
            yield from scan.takes("}")

    def _as_object(self, value: str) -> str:
        """Arguments that were read whole: an object, or a string that holds one."""
        if value.startswith('"'):
            value = text.strip(BLANKS) if isinstance(text := decoded(normalised(value, close=True)), str) else ""
        return normalised(value, close=not self._cut) if value.startswith("{") else ""

    @classmethod
    def _object(cls, rules: Rules, name: str, key: str, parameters: Schema, gap: str = "") -> str:
        return rf'/{gap}\{{"name": ?"{name}", ?"{key}": ?/ {rules.json(parameters)} /\}}{gap}/'

    @classmethod
    def body(cls, rules: Rules, name: str, parameters: Schema) -> str:
        return cls._object(rules, name, "arguments", parameters, r"\n?")
