"""Short chat templates that show tools and calls in each style."""

from gguf import TokenType

from tests.support.tiny import CHATML, TOKENS, TYPES

_FRAME = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.reasoning_content }}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}CALL{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\nTHINK"
)
_NAME, _ARGUMENTS = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
_EACH = "{% for key, value in call.function.arguments | items %}"
_CLOSED = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_PARTS = {
    "json": (f'<tool_call>{{"name": "{_NAME}", "arguments": {_ARGUMENTS}}}</tool_call>', _CLOSED),
    "tagged": (
        f"<tool_call><function={_NAME}>{_EACH}<parameter={{{{ key }}}}>{{{{ value }}}}</parameter>{{% endfor %}}",
        "<think>\n",
    ),
    "llama": (f'{{# <|start_header_id|> #}}{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}', ""),
    "gemma": (f"<|tool_call>call:{_NAME}{_ARGUMENTS}<tool_call|>", "{# <|channel>thought <channel|> #}"),
}
TEMPLATES = {name: _FRAME.replace("CALL", call).replace("THINK", think) for name, (call, think) in _PARTS.items()}
TEMPLATES["fallback"] = CHATML
CALL_MARKERS = ["<tool_call>", "</tool_call>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]
WITH_MARKERS = {"tokens": TOKENS + CALL_MARKERS, "types": TYPES + [TokenType.CONTROL] * len(CALL_MARKERS)}

# A user's template in the form of SmolLM2's model card: it lists the tools, and shows only a message's text.
LISTING = (
    "{% if tools %}<|im_start|>system\nYour tools: <tools>{{ tools | tojson }}</tools>\nTo use some, write:\n"
    '<tool_call>[{"name": "tool_name", "arguments": {"parameter": "value"}}, ...]</tool_call><|im_end|>\n{% endif %}'
) + CHATML
