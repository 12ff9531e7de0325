"""Hermes, Qwen 3 and QwQ: `<tool_call>{"name": "f", "arguments": {"k": 1}}</tool_call>`

SmolLM2 writes a list of such objects in one block, and an empty list for no call.
"""

from prism.schemas import Schema
from prism.text.calls.parser import CallParser
from prism.text.exact_json import decoded
from prism.text.grammars import GAP, Rules
from prism.text.literals import Normaliser, normalised
from prism.text.scanner import BLANKS, Reading, Sink

_SPACING = r"/[ \n]{1,5}/?"  # enough for an indented line, and too little for a model to pad for ever


class JsonCalls(CallParser):
    """Calls as JSON objects, alone or in a list."""

    name = "json"
    _in_list = False

    def _read_call(self) -> Reading[None]:
        self.scan.take(len(self.opener))
        yield from self._read_json()

    def _read_json(self) -> Reading[None]:
        """An object, a list up to the end of its first object, or an empty list."""
        scan = self.scan
        yield from scan.skip()
        self._in_list = yield from scan.takes("[")
        if not self._in_list or (yield from scan.skip()) != "]":
            yield from self._read_object()
            return
        scan.take()
        self._in_list = False
        yield from scan.skip()
        if (yield from scan.sees(self.closer)) or scan.ends_within(self.closer):
            self._commit_no_call()

    def _read_further_calls(self) -> Reading[bool]:
        scan = self.scan
        while not self.finished and (yield from scan.skip(BLANKS + ",")) == "{":
            if not (yield from self._attempt(self._read_object())):
                return False
        if self._in_list and not self.finished:
            is_closed = yield from scan.takes("]")
            if not is_closed and self._cut and not (yield from scan.peek()):
                self.between_calls = False  # more calls may have been coming
        return True

    def _accepts(self, name: str) -> bool:
        return bool(name)

    def _copy_value(self, sink: Sink, normaliser: Normaliser) -> Reading[None]:
        """Up to the value's end, or to a closer that comes too soon."""
        scan = self.scan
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
        """One call's object, whose keys may come in any order."""
        scan = self.scan
        early = ""  # arguments that came before the name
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
                given = True
                continue
            value = yield from self._read_value()
            if key == "name" and not self._committed:
                if not isinstance(name := decoded(value), str) or not self._accepts(name := name.rstrip(BLANKS)):
                    return
                self._commit(name, early or "{")
                given = bool(early)
            elif is_arguments and (arguments := self._as_object(value)):
                early = arguments
                if self._committed:
                    self._add(arguments[1:])
                    given = True
        if self._committed:
            self._close("" if given else "}", reached_end=not (yield from scan.peek()))
            yield from scan.takes("}")

    def _as_object(self, value: str) -> str:
        """Arguments that were read whole: an object, or a string that holds one."""
        if value.startswith('"'):
            value = text.strip(BLANKS) if isinstance(text := decoded(normalised(value, close=True)), str) else ""
        return normalised(value, close=not self._cut) if value.startswith("{") else ""

    @classmethod
    def _object(cls, rules: Rules, name: str, key: str, parameters: Schema) -> str:
        """The grammar of a call's object, whose arguments are under `key`."""
        start = rules.rule(rf'/\{{"name": ?"/ {rules.text(name)} /", ?"{key}": ?/', form="T{}")
        return f'{start} {rules.json(parameters)} "}}"'

    @classmethod
    def body(cls, rules: Rules, name: str, parameters: Schema) -> str:
        """One object."""
        return cls._object(rules, name, "arguments", parameters)

    @classmethod
    def _inside_block(cls, rules: Rules, bodies: str, *, optional: bool) -> str:
        """The grammar of what a block holds. `optional` says that the reply need not make a call."""
        return bodies

    @classmethod
    def grammar(cls, rules: Rules, bodies: str, *, prose: bool) -> str:
        """Blocks, each with one of `bodies`."""
        inside = rules.rule(f"{GAP} ({cls._inside_block(rules, bodies, optional=prose)}) {GAP}")
        return super().grammar(rules, inside, prose=prose)


class ListedCalls(JsonCalls):
    """The JSON style where the prompt asks for a list. It reads the same, but its grammar allows lists too."""

    @classmethod
    def _inside_block(cls, rules: Rules, bodies: str, *, optional: bool) -> str:
        items = f'{bodies} ("," {_SPACING} {bodies})* {_SPACING}'
        if optional:
            items = f"({items})?"
        return f'{bodies} | "[" {_SPACING} {items} "]"'
