"""The string formats that a grammar enforces, each as a pattern for the values that are safe to write."""

_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY_OF_ANY_YEAR = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY_OF_ANY_YEAR}|{_LEAP_YEAR}-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_MINUTE})"

_COUNT = "[0-9]{1,9}"
_DAYS = f"(?:{_COUNT}Y(?:{_COUNT}M(?:{_COUNT}D)?)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"
_HOURS = f"T(?:{_COUNT}H(?:{_COUNT}M(?:{_COUNT}S)?)?|{_COUNT}M(?:{_COUNT}S)?|{_COUNT}S)"

_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"


def _hex_groups(least: int, most: int) -> str:
    """From `least` to `most` of an IPv6 address's groups, with colons between them."""
    if most == 0:
        return ""
    groups = f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}})"
    return groups if least else f"{groups}?"


_SHORTENED_IPV6 = [f"{_hex_groups(before, before)}::{_hex_groups(0, 7 - before)}" for before in range(8)]
_IPV6 = f"(?:{'|'.join([_hex_groups(8, 8), *_SHORTENED_IPV6])})"

_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_MAIL_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"


def _uri_text(more: str = "") -> str:
    return f"(?:[a-zA-Z0-9._~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"//(?:{_uri_text(':')}*@)?(?:\[{_IPV6}\]|{_uri_text()}*)(?::[0-9]{{1,5}})?"
_PATH = f"(?:{_AUTHORITY}(?:/{_uri_text(':@/')}*)?|/?(?:{_uri_text(':@')}{_uri_text(':@/')}*)?)"
_QUERY = f"{_uri_text(':@/?')}*"

FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "duration": f"^P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_COUNT}W)$",
    "email": rf"^(?=[^@]{{1,64}}@){_MAIL_WORD}(?:\.{_MAIL_WORD})*@{_HOSTNAME}$",
    "hostname": f"^{_HOSTNAME}$",
    "ipv4": rf"^{_BYTE}(?:\.{_BYTE}){{3}}$",
    "ipv6": f"^{_IPV6}$",
    "uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "uri": rf"^[a-zA-Z][a-zA-Z0-9+.-]*:{_PATH}(?:\?{_QUERY})?(?:#{_QUERY})?$",
}
