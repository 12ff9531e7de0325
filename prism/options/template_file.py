"""Read the `chat_template` option."""

import os
from pathlib import Path

import msgspec

from prism.errors import RejectedInput

MAX_TEMPLATE_CHARACTERS = 1 << 20
_MAX_FILE_CHARACTERS = 16 << 20  # a tokenizer's configuration also lists its added tokens


class _TemplateFile(msgspec.Struct):
    chat_template: str


def _read_template(path: Path) -> str:
    """A jinja file, or the `chat_template` of a JSON file such as `tokenizer_config.json`."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_CHARACTERS)
        return msgspec.json.decode(text, type=_TemplateFile).chat_template if path.suffix.lower() == ".json" else text
    except OSError as error:
        cause = error.strerror
    except UnicodeDecodeError:
        cause = "the file is not UTF-8 text"
    except ValueError as error:
        cause = f"a JSON file must have the template as its chat_template: {error}"
    raise RejectedInput(f"chat_template {path}: {cause}", "chat_template")


def template_source(template: object) -> object:
    """The `chat_template` option as jinja source. A path is read, and anything but text is left for `checked`."""
    source = _read_template(Path(template)) if isinstance(template, os.PathLike) else template
    if not isinstance(source, str):
        return source
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise RejectedInput(f"chat_template may have at most {MAX_TEMPLATE_CHARACTERS} characters", "chat_template")
    if "{{" not in source and "{%" not in source:  # it would be the whole of every prompt
        reason = f"chat_template must be a jinja template, or a pathlib.Path to one, not {source!r:.60}"
        if isinstance(template, os.PathLike):
            reason = f"chat_template {template}: the file holds no jinja template"
        raise RejectedInput(reason, "chat_template")
    return source.removeprefix("\ufeff")
