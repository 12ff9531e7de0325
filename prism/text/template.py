"""Turn a conversation into a prompt with a chat template, as transformers does."""

import hashlib
import re
from functools import partial
from typing import Any, Self

from prism.errors import PrismError, RejectedInput
from prism.messages import Message
from prism.prompts import Prompt
from prism.schemas import Schema
from prism.text.calls.fallback import spelled_out
from prism.text.calls.json_style import ListedCalls
from prism.text.calls.styles import style_of
from prism.text.conversation import escaped, plain_messages, plain_tools, with_every_field
from prism.text.reasoning import CHANNEL, THINK, Part
from prism.text.repairs import repaired
from prism.text.sandbox import SandboxedTemplate
from prism.text.tokenizer import Tokenizer

# Marks where a message that is to be continued ends. No valid text holds a lone surrogate, so none can forge it.
_MESSAGE_END = "\udfff"


class UnfinishedMessage(str):
    """A prompt that ends within the assistant's message. Its text cannot tell in which part, so `continues` does."""

    continues: Part

    def __new__(cls, text: str, continues: Part) -> Self:
        """`continues` is the part of the message that the reply goes on with."""
        prompt = super().__new__(cls, text)
        prompt.continues = continues
        return prompt


class ChatTemplate:
    """The model's template or the user's, and what its source says of how the model reasons and calls tools."""

    def __init__(self, source: str | None, tokenizer: Tokenizer) -> None:
        self._source = source or ""
        self._tokenizer = tokenizer
        self.fingerprint = hashlib.sha256(self._source.encode()).hexdigest()
        self._own_style = style_of(self._source)
        self.style = self._own_style or ListedCalls
        self.markers = CHANNEL if CHANNEL.closer in self._source else THINK
        names_markers = self.markers.opener in self._source or self.markers.closer in self._source
        self.has_markers = names_markers or self.markers.closer in tokenizer.marker_ids
        self.reasons = self.has_markers or re.search(r"\breasoning_effort\b", self._source) is not None
        ends = {"bos_token": tokenizer.start, "eos_token": tokenizer.end}
        spellings = {name: "" if token is None else tokenizer.tokens[token] for name, token in ends.items()}
        self._template = SandboxedTemplate(self._source, spellings)

    def compile(self) -> None:
        """Like rendering, this runs the template's code, so callers bound its time and memory."""
        self._template.compile()

    def render(self, prompt: Prompt) -> str:
        """The text that the reply follows, for `Tokenizer.encode_marked`. It may be an `UnfinishedMessage`."""
        if not self._source:
            raise RejectedInput("this model has no chat template: give one as `chat_template`, or use `complete`")
        if prompt.think and not self.reasons:
            raise RejectedInput("think cannot be turned on: this model does not reason", "think")
        messages = plain_messages(prompt.messages, self._tokenizer.markers.escape)
        if not prompt.continue_final_message:
            return self._before_reply(prompt, messages)
        *earlier, final = messages
        if final["content"]:
            return self._within_content(prompt, earlier, final)
        if final.get("reasoning_content") and self.has_markers:
            return self._within_reasoning(prompt, earlier, final["reasoning_content"])
        return self._before_reply(prompt, earlier)

    def _before_reply(self, prompt: Prompt, messages: list[Message]) -> str:
        text = self._run(prompt, messages, prompt.think, add_generation_prompt=True)
        if prompt.think is False and text.rstrip().endswith(self.markers.opener):  # the template has no switch
            return text + self.markers.ending
        return text

    def _within_content(self, prompt: Prompt, earlier: list[Message], final: Message) -> str:
        """The mark after the content also keeps a template from trimming the white space that the reply follows."""
        marked = final | {"content": final["content"] + _MESSAGE_END}
        text = self._run(prompt, [*earlier, marked], prompt.think, add_generation_prompt=False)
        if _MESSAGE_END not in text:
            reason = "the last message cannot be continued, since the chat template does not show its text"
            raise RejectedInput(reason, "continue_final_message")
        return UnfinishedMessage(text[: text.rindex(_MESSAGE_END)].replace(_MESSAGE_END, ""), "content")

    def _within_reasoning(self, prompt: Prompt, earlier: list[Message], reasoning: str) -> str:
        """Templates close a message's reasoning or drop it, so this is written after the prompt for a new reply."""
        text = self._run(prompt, earlier, True, add_generation_prompt=True)
        if not text.rstrip().endswith(self.markers.opener):
            text += f"{self.markers.opener}\n"
        if prompt.think is False:
            return text + reasoning + self.markers.ending
        return UnfinishedMessage(text + reasoning, "reasoning")

    def _run(self, prompt: Prompt, messages: list[Message], think: bool | None, *, add_generation_prompt: bool) -> str:
        escape = self._tokenizer.markers.escape
        tools = plain_tools(prompt.tools, escape)
        if self._own_style is None and (tools or any("tool_calls" in message for message in messages)):
            messages = spelled_out(messages, tools)
            tools = []
        switches = {} if think is None else {"enable_thinking": think, "thinking": think}  # Granite reads the second
        variables = switches | escaped(prompt.template_options, escape)
        variables["tools"] = self._accepted_tools(tools, variables) or None
        messages = repaired(messages, partial(self._probe, variables), lists_calls=self.style is ListedCalls)
        variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        if isinstance(text := self._template.attempt(variables), PrismError):
            raise text
        return text

    def _probe(self, variables: dict[str, Any], messages: list[Message]) -> str:
        """The prompt for a trial conversation, or "" if the template fails on it."""
        text = self._template.attempt(variables | {"messages": messages, "add_generation_prompt": True})
        return text if isinstance(text, str) else ""

    def _accepted_tools(self, tools: list[Schema], variables: dict[str, Any]) -> list[Schema]:
        """Some templates fail on a tool that has no description or no parameters. Only they get empty ones."""
        filled = [with_every_field(tool) for tool in tools]
        if filled == tools or self._probe(variables | {"tools": tools}, [{"role": "user", "content": "?"}]):
            return tools
        return filled
