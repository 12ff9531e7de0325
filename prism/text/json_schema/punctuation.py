"""Lark expressions for what stands between the values of JSON."""

# At most a space, or a new line with its indentation, so that a model cannot pad for ever.
_BLANKS = r"( |\n[ \t]{0,24})?"

OPEN_ARRAY = rf"/\[{_BLANKS}/"
CLOSE_ARRAY = rf"/{_BLANKS}\]/"
EMPTY_ARRAY = f'{OPEN_ARRAY} "]"'
OPEN_OBJECT = rf"/\{{{_BLANKS}/"
CLOSE_OBJECT = rf"/{_BLANKS}\}}/"
COMMA = f"/{_BLANKS},{_BLANKS}/"
COLON = f"/{_BLANKS}:{_BLANKS}/"


def more_of(expression: str, least: int, most: int | None) -> str:
    """From `least` to `most` further items or members, each after a comma. None is no limit."""
    if most == 0:
        return '""'
    return f"({COMMA} {expression}){{{least},{'' if most is None else most}}}"
