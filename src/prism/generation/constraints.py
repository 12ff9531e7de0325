"""Hold a reply to a schema, a regular expression, a grammar or a set of tools, with llguidance."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance
import msgspec

from prism.errors import RejectedInput
from prism.options import Options
from prism.schemas import Function, Schema, functions
from prism.text.calls.parser import CallParser
from prism.text.grammars import Rules, listed
from prism.text.tokenizer import Tokenizer

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_STACK_BYTES = 512 << 20  # llguidance follows chains of references by recursion, which overflows an ordinary stack


class _Table:
    """A vocabulary as llguidance reads one. A grammar matches a marker only by its id, never as text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id, self.bos_token_id = min(tokenizer.end_tokens), None
        self.tokens = [tokenizer.piece(token) for token in range(len(tokenizer.tokens))]
        for token in {*tokenizer.marker_ids.values(), *tokenizer.end_tokens}:
            self.tokens[token] = b"\xff" + tokenizer.tokens[token].encode()

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, continuing=True)


def vocabulary_for_grammars(tokenizer: Tokenizer) -> llguidance.LLTokenizer:
    if not tokenizer.end_tokens:
        raise RejectedInput("this model has no end token, so a constrained reply could not end")
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Table(tokenizer)), None, sorted(tokenizer.end_tokens))


def _parameters(function: Function) -> Schema:
    """An object, with no argument that the function does not name."""
    schema: dict[str, Any] = {"type": "object"} | (function.parameters or {"properties": {}})
    properties = schema.get("properties", {})
    if not isinstance(properties, dict) or schema["type"] != "object":
        raise RejectedInput(f"the parameters of the tool {function.name} are not those of an object", "tools")
    is_listed = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    if is_listed and all(isinstance(key, str) and key in properties for key in listed(schema, "required")):
        schema.setdefault("additionalProperties", False)
    return schema


class Constraint:
    def __init__(self, vocabulary: llguidance.LLTokenizer, grammar: str, option: str) -> None:
        threading.stack_size(_STACK_BYTES)
        with ThreadPoolExecutor(1) as pool:
            self._matcher = pool.submit(llguidance.LLMatcher, vocabulary, grammar, log_level=0, limits=_LIMITS).result()
        threading.stack_size(0)
        self._option, self._mask, self.is_complete = option, b"", False
        self.allowed()

    def allowed(self) -> bytes:
        """A bit for each token that may come next."""
        self._mask = self._mask or self._matcher.compute_bitmask()
        if self._matcher.is_error():
            lines = [line for line in self._matcher.get_error().splitlines() if line.strip()]
            raise RejectedInput(f"{self._option} cannot be enforced: {lines[0][:300]}", self._option)
        return self._mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._mask = b""
        self.is_complete = self._matcher.is_stopped() and not self._matcher.is_error()


def _lark(options: Options, rules: Rules, style: type[CallParser]) -> str:
    choices = []
    if options.tools:
        bodies = []
        for function in functions(options.tools):
            if options.forced_tool in (None, function.name):
                rules.lenient = function.strict is False or not (function.strict or options.must_call)
                bodies.append(style.body(rules, function.name, _parameters(function)))
        choices.append(style.grammar(rules, rules.either(bodies), prose=not options.must_call and not options.schema))
    if options.schema and not options.must_call:
        rules.lenient = False
        choices.append(rules.json(msgspec.json.decode(options.schema)))
    return rules.grammar(" | ".join(choices))


def constraint_for(
    options: Options, tokenizer: Tokenizer, vocabulary: llguidance.LLTokenizer, style: type[CallParser]
) -> Constraint:
    option = next((name for name in ("regex", "grammar", "schema") if getattr(options, name) is not None), "tools")
    option = "tools" if options.must_call else option
    try:
        if options.regex is not None:
            grammar = llguidance.grammar_from("regex", options.regex)
        elif options.grammar is not None:
            grammar = llguidance.grammar_from("grammar", options.grammar)
        else:
            grammar = _lark(options, Rules(tokenizer.marker_ids), style)
    except (ValueError, TypeError, RecursionError) as error:  # a schema's keywords can hold anything
        raise RejectedInput(f"{option} cannot be enforced: {str(error)[:300]}", option) from None
    return Constraint(vocabulary, grammar, option)
