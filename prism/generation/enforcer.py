"""Compile a call's constraint, follow the reply through it with llguidance, and check the finished values.

A caller's grammar or schema can take any amount of time, memory or stack in native code, so all of this runs in a
process that the actor can afford to lose.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import llguidance

from prism.errors import RejectedInput
from prism.options.calls import CallConfig
from prism.schemas import Schema
from prism.text.calls.parser import CallParser
from prism.text.gbnf import as_lark
from prism.text.grammars import Rules
from prism.text.json_schema.alternatives import keywords
from prism.text.json_schema.normalise import normalised
from prism.text.json_schema.validation import exactly_decoded, first_problem, shortened, validator_for
from prism.text.tokenizer import Tokenizer
from prism.tools import Tool

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_MOST_FRAMES = 20_000  # references can nest a schema far deeper than its text is nested
_LISTING = re.compile(r" *[0-9]+ \| .*|[ ^]*|<non-verbose/>")  # lines of an error that only show the grammar


class _Table:
    """A vocabulary as llguidance reads one. A grammar matches a marker only by its id, never as text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(tokenizer.end_tokens)
        self.bos_token_id = None
        self.tokens = [tokenizer.piece(token) for token in range(len(tokenizer.tokens))]
        for token in {*tokenizer.marker_ids.values(), *tokenizer.end_tokens}:
            self.tokens[token] = b"\xff" + tokenizer.tokens[token].encode()

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, continuing=True)


def vocabulary_for_grammars(tokenizer: Tokenizer) -> llguidance.LLTokenizer:
    """llguidance's index of a model's tokens."""
    if not tokenizer.end_tokens:
        raise RejectedInput("this model has no end token, so a constrained reply could not end")
    validator_for({"pattern": "."})  # the first one compiles the standard's own schema, which every fork would repeat
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Table(tokenizer)), None, sorted(tokenizer.end_tokens))


@contextmanager
def _refusing(subject: str, option: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RejectedInput(f"{subject} cannot be enforced: {error}", option) from None
    except RecursionError:
        raise RejectedInput(f"{subject} cannot be enforced: it is nested too deeply", option) from None


def _parameters(function: Tool, rules: Rules) -> Schema:
    """A tool's parameters in normal form, with what the styles need to know of them spelled out."""
    given: Schema = {"type": "object"} | (function.parameters or {"properties": {}})
    if given["type"] not in ("object", ["object"]) or not isinstance(given.get("properties") or {}, dict):
        raise ValueError("its parameters are not those of an object")
    schema = normalised(given | {"type": "object"}, lenient=function.strict is False)
    validator_for(schema)
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    is_plain = keywords(schema) - {"required"} == {"type", "properties"}
    if is_plain and all(name in properties for name in required):
        schema["additionalProperties"] = False
    if schema.get("additionalProperties") is False:  # a style could begin an argument for which there is no value
        for name in [name for name in properties if name not in required]:
            if rules.json(properties[name], schema) == rules.nothing():
                del properties[name]
    rules.json(schema)  # which refuses a tool that cannot be called at all
    return schema


class Enforcer:
    """Follows one call at a time, from `compile` on."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: llguidance.LLTokenizer, style: type[CallParser]) -> None:
        self._marker_ids = tokenizer.marker_ids
        self._vocabulary = vocabulary
        self._style = style

    def compile(self, options: CallConfig) -> bytes:
        """Build a call's grammar, and give a bit for each token that may come first. Raises `RejectedInput`."""
        sys.setrecursionlimit(_MOST_FRAMES)
        self._options = options
        self._content_schema: Schema | None = None  # if it is to be checked
        self._call_schemas: dict[str, Schema | None] = {}  # of each tool that may be called, if it is to be checked
        tools = [tool for tool in options.tools if options.forced_tool in (None, tool.name)]
        with _refusing(options.constraint_name, options.constraint_name):
            if options.regex is not None:
                return self._start(llguidance.grammar_from("regex", options.regex))
            if options.grammar is not None:
                return self._start(llguidance.grammar_from("lark", as_lark(options.grammar)))
            try:
                return self._start(self._grammar(tools, None if options.must_call else options.schema))
            except ValueError:
                for tool in tools:  # llguidance does not say whose part of the grammar it has refused
                    with _refusing(f"the tool {tool.name}", "tools"):
                        self._start(self._grammar([tool], None))
                raise

    def _grammar(self, tools: list[Tool], schema_text: str | None) -> str:
        options = self._options
        rules = Rules(self._marker_ids)
        choices = []
        bodies = []
        for tool in tools:
            with _refusing(f"the tool {tool.name}", "tools"):
                parameters = _parameters(tool, rules)
                bodies.append(self._style.body(rules, tool.name, parameters))
            self._call_schemas[tool.name] = None if tool.strict is False else parameters
        if bodies:
            allows_prose = not options.must_call and options.schema is None
            choices.append(self._style.grammar(rules, rules.either(bodies), prose=allows_prose))
        if schema_text is not None:
            with _refusing("schema", "schema"):
                schema = normalised(exactly_decoded(schema_text), lenient=not options.strict)
                validator_for(schema)
                choices.append(rules.json(schema))
            self._content_schema = schema if options.strict else None
        return rules.grammar(" | ".join(choices))

    def _start(self, grammar: str) -> bytes:
        self._matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        return self._allowed()

    def _allowed(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            lines = [line.strip() for line in self._matcher.get_error().splitlines() if not _LISTING.fullmatch(line)]
            cause = " ".join(map(shortened, lines))
            raise ValueError(cause.replace("NoExtensionBias", "it allows no text that this model can write"))
        return mask

    def advance(self, token: int) -> tuple[bytes, bool]:
        """Take a token. Give a bit for each that may follow it, and whether nothing but the end may."""
        self._matcher.consume_token(token)
        is_complete = self._matcher.is_stopped()
        try:
            return self._allowed(), is_complete
        except ValueError as error:
            option = self._options.constraint_name
            raise RejectedInput(f"{option} cannot be enforced: {error}", option) from None

    def problem(self, content: str | None, calls: list[tuple[str, str]]) -> str | None:
        """Why the content, or a call's name and arguments, do not fit their whole schema. None if they all do."""
        schema = self._content_schema
        if content is not None and schema is not None:
            problem = first_problem(validator_for(schema), content)
            if problem:
                return f"the reply does not fit the schema: {problem}"
        for name, arguments in calls:
            if name not in self._call_schemas:
                return f"the model called {name!r:.140}, which is not one of the tools that it may call"
            schema = self._call_schemas[name]
            problem = None if schema is None else first_problem(validator_for(schema), arguments)
            if problem:
                return f"the call to {name} does not fit that tool's parameters: {problem}"
        return None
