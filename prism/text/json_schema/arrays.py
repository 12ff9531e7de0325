"""The grammar of an array: its items, their number and their uniqueness."""

from typing import TYPE_CHECKING, Any

from prism.text.json_schema.alternatives import Alternative, Unsatisfiable
from prism.text.json_schema.punctuation import CLOSE_ARRAY, COMMA, EMPTY_ARRAY, OPEN_ARRAY, more_of
from prism.text.json_schema.validation import exactly_encoded

if TYPE_CHECKING:
    from prism.text.json_schema.grammar import SchemaGrammar

_MOST_UNIQUE_CHOICES = 64  # llguidance remembers which have been used in one 64-bit word


def _item_schemas(alternative: Alternative, index: int) -> list[Any]:
    schemas = []
    for part in alternative.parts:
        prefix = part.get("prefixItems", ())
        schemas.append(prefix[index] if index < len(prefix) else part.get("items", True))
    is_beyond_prefixes = all(index >= len(prefix) for prefix in alternative.all("prefixItems"))
    if is_beyond_prefixes and not alternative.all("items") and not alternative.all("contains"):
        schemas += alternative.all("unevaluatedItems")
    return schemas


def _unique_items(grammar: "SchemaGrammar", alternative: Alternative, least: int, most: int | None) -> str | None:
    """One or more items with no repeats, if there are few enough choices for a grammar to remember them."""
    choices: dict[str, Any] = {}
    for item in grammar.alternatives(_item_schemas(alternative, 0)):
        values = grammar.listed_values(item)
        if values is None:
            return None
        choices |= {exactly_encoded(value): value for value in values}
    if len(choices) > _MOST_UNIQUE_CHOICES:
        return None
    if len(choices) < least:
        raise Unsatisfiable(alternative.place, f"minItems is {least}, but only {len(choices)} different items fit")
    most = len(choices) if most is None else min(most, len(choices))
    # These two rules take a parameter, which has a bit for each choice that has been used.
    item_number = grammar.lark.reserve()
    rest_number = grammar.lark.reserve()
    options = [
        f"{grammar.literal(value)} r{rest_number}::set_bit({bit}) %if bit_clear({bit})"
        for bit, value in enumerate(choices.values())
    ]
    grammar.lark.rule(" | ".join(options), item_number, form="r{}::_")
    rest = f'"" %if bit_count_ge(_, {least}) | {COMMA} r{item_number}::_ %if bit_count_lt(_, {most})'
    grammar.lark.rule(rest, rest_number, form="r{}::_")
    return f"r{item_number}::0"


def array_rule(grammar: "SchemaGrammar", alternative: Alternative) -> str:
    """The arrays that fit. Raises `Unsatisfiable`."""
    least, most = alternative.counts("Items")
    prefix_length = max(map(len, alternative.all("prefixItems")), default=0)
    items: list[str] = []  # the rule at each place of the prefix, and then that of all later places
    while len(items) <= prefix_length and len(items) != most:
        try:
            items.append(grammar.value(_item_schemas(alternative, len(items)), alternative.place))
        except Unsatisfiable:
            if len(items) < least:
                raise
            most = len(items)
    if not items:
        return EMPTY_ARRAY
    body = None
    if any(alternative.all("uniqueItems")) and not prefix_length:
        body = _unique_items(grammar, alternative, least, most)
    if body is None:
        rest = more_of(items[-1], max(0, least - len(items)), None if most is None else most - len(items))
        for index in reversed(range(1, len(items))):
            rest = grammar.lark.rule(f"{COMMA} {items[index]} {rest}") + ("" if index < least else "?")
        body = f"{items[0]} {rest}"
    filled = f"{OPEN_ARRAY} {body} {CLOSE_ARRAY}"
    return filled if least else f"{filled} | {EMPTY_ARRAY}"
