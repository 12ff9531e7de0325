"""Encode server-sent events."""

import msgspec

EVENT_STREAM = "text/event-stream"
_UNICODE_LINE_BREAKS = "\x85\u2028\u2029"


def sse(data: object, name: str = "") -> bytes:
    """Encode one event, whose data is JSON."""
    text = msgspec.json.encode(data)
    if not text.isascii():
        for character in _UNICODE_LINE_BREAKS:  # some clients split lines at these too
            text = text.replace(character.encode(), b"\\u%04x" % ord(character))
    if name:
        return b"event: %s\ndata: %s\n\n" % (name.encode(), text)
    return b"data: %s\n\n" % text
