"""Which style a model writes its calls in."""

import re

from prism.text.calls.gemma_style import GemmaCalls
from prism.text.calls.json_style import JsonCalls, ListedCalls
from prism.text.calls.llama_style import LlamaCalls
from prism.text.calls.parser import CallParser
from prism.text.calls.tagged_style import TaggedCalls

_SIGNS: dict[type[CallParser], tuple[str, ...]] = {
    GemmaCalls: (GemmaCalls.opener,),
    TaggedCalls: ("<function=", "<parameter="),
    JsonCalls: (JsonCalls.opener,),
    LlamaCalls: ("<|start_header_id|>", '"parameters"'),
}
_LIST = re.compile(r"<tool_call>(\s|\\n)*\[")  # as in SmolLM2's model card


def style_of(template: str) -> type[CallParser] | None:
    """None if the template does not take tools, or shows calls in a way that Prism cannot read."""
    if not re.search(r"\btools\b", template):
        return None
    styles = (style for style, signs in _SIGNS.items() if all(sign in template for sign in signs))
    style = next(styles, None)
    return ListedCalls if style is JsonCalls and _LIST.search(template) else style
