"""The grammar of a number or a string."""

from decimal import Decimal
from functools import lru_cache

import llguidance

from prism.text.json_schema.alternatives import BOUNDS, Alternative, Unsatisfiable, demands, types_of
from prism.text.json_schema.formats import FORMATS
from prism.text.json_schema.numbers import Number, Range, in_range, range_of
from prism.text.json_schema.strings import ANY_CHARACTER, matching
from prism.text.json_schema.validation import exactly_encoded
from prism.text.lark import Lark

_ALLOWS_NOTHING = "NoExtensionBias"  # as llguidance puts it
_MOST_EXACT_DIGITS = 15  # of a float
_MOST_STEP_DIGITS = 5  # llguidance searches through every remainder


@lru_cache(1024)
def _problem(rule: str, terminal: str = '""') -> str:
    """What llguidance has against a small grammar, or "" if it can be used."""
    vocabulary = llguidance.LLTokenizer("byte")
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(vocabulary, f"start: {rule}\nT: {terminal}", log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher.get_error()


def _range(alternative: Alternative, *, is_integer: bool) -> Range:
    def bounds(inclusive: str, exclusive: str) -> list[tuple[Number, bool]]:
        return [(bound, name == exclusive) for name in (inclusive, exclusive) for bound in alternative.all(name)]

    multiples_of = alternative.all("multipleOf") + ([1] if is_integer else [])
    return range_of(bounds("minimum", "exclusiveMinimum"), bounds("maximum", "exclusiveMaximum"), multiples_of)


def _excluded_numbers(alternative: Alternative) -> list[str]:
    values = [value for value in alternative.excluded_values("integer") if type(value) in (int, Decimal)]
    excluded = [in_range(range_of([(value, False)], [(value, False)], []), is_integer=False) for value in values]
    for schema in alternative.excluded:
        if demands(schema, "integer") <= BOUNDS:
            is_integer = "number" not in types_of(schema)
            numbers = _range(Alternative((schema,)), is_integer=is_integer)
            if not numbers.is_empty:
                excluded.append(in_range(numbers, is_integer=False))
    return excluded


def _multiples(numbers: Range, *, is_integer: bool) -> str | None:
    """Only llguidance's own JSON compiler can test divisibility. It rounds bounds, so it gets no long ones."""
    limits = {"minimum": numbers.least, "maximum": numbers.most, "multipleOf": numbers.step}
    given = {keyword: limit for keyword, limit in limits.items() if limit is not None}
    if any(len(limit.as_tuple().digits) > _MOST_EXACT_DIGITS for limit in given.values()):
        return None
    if len(given["multipleOf"].as_tuple().digits) > _MOST_STEP_DIGITS:
        return None
    schema = {"type": "integer" if is_integer else "number", **given, "x-guidance": {"whitespace_flexible": False}}
    rule = f"%json {exactly_encoded(schema)}"
    return None if _problem(rule) else rule


def number_rule(lark: Lark, alternative: Alternative) -> str:
    """The numbers that fit. Raises `Unsatisfiable`."""
    is_integer = "number" not in alternative.types
    numbers = _range(alternative, is_integer=is_integer)
    if numbers.is_empty:
        kind = "integer" if is_integer else "number"
        step = " that is a multiple of multipleOf" if alternative.all("multipleOf") else ""
        raise Unsatisfiable(alternative.place, f"there is no {kind} between the minimum and the maximum{step}")
    needs_division = numbers.step is not None and not numbers.has_decimal_step
    if needs_division and (multiples := _multiples(numbers, is_integer=is_integer)):
        return lark.rule(multiples)
    body = in_range(numbers, is_integer=is_integer)
    if excluded := _excluded_numbers(alternative):
        # With no exponent, which would be another way to write an excluded number.
        body = f"({body}) & /[^eE]*/ & ~({' | '.join(excluded)})"
        if _ALLOWS_NOTHING in _problem("T", body):
            raise Unsatisfiable(alternative.place, "every number that fits is also ruled out")
    return lark.terminal(body)


def _quoted(tests: list[str]) -> str:
    return rf'"\"" ({" & ".join(tests)}) "\""'


def string_rule(lark: Lark, alternative: Alternative) -> str:
    """The strings that fit. Raises `Unsatisfiable`."""
    least, most = alternative.counts("Length")
    upper_bound = "" if most is None else most
    length = '""' if most == 0 else f"{ANY_CHARACTER}{{{least},{upper_bound}}}"
    patterns = alternative.all("pattern") + [FORMATS[name] for name in alternative.all("format") if name in FORMATS]
    tests = [test for pattern in patterns if (test := matching(pattern))]
    if not tests or least or most is not None:
        tests.append(length)
    for pattern in alternative.excluded_by("pattern", "string"):
        if test := matching(pattern, exactly=True):
            tests.append(f"~{test}")
    if excluded := [value for value in alternative.excluded_values("string") if isinstance(value, str)]:
        tests.append(f"~({' | '.join(lark.text(exactly_encoded(value)[1:-1]) for value in excluded)})")
    if tests != [length] and (problem := _problem("T", _quoted(tests))):
        if _ALLOWS_NOTHING in problem:
            raise Unsatisfiable(alternative.place, "no string fits its pattern, format and length together")
        tests = [length]  # it is too intricate for a grammar, and is left to the validator
    return lark.terminal(_quoted(tests))
