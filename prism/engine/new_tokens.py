"""The tokens that one turn adds to an engine's conversation."""

from prism.actors.supervisor import Supervisor
from prism.errors import RejectedInput
from prism.messages import ChatMessage, as_messages, with_system


def _common_suffix(first: list[int], second: list[int]) -> list[int]:
    length = 0
    for one, other in zip(reversed(first), reversed(second), strict=False):
        if one != other:
            break
        length += 1
    return first[len(first) - length :]


async def of_first_message(supervisor: Supervisor, text: str, *, system: str, think: bool) -> list[int]:
    """Return the whole chat prompt of a conversation that starts with this message."""
    return await supervisor.tokenize(with_system(system, as_messages(text)), think=think)


async def of_later_message(supervisor: Supervisor, text: str, *, think: bool) -> list[int]:
    """Return what the chat template puts after a reply, when this message follows it.

    A template renders only whole conversations. Two that differ only in that reply share just the wanted part at their
    ends.
    """

    async def after_reply(reply: str) -> list[int]:
        earlier = [ChatMessage.of("user", "?"), ChatMessage.of("assistant", reply)]
        return await supervisor.tokenize(earlier + as_messages(text), think=think)

    return _common_suffix(await after_reply("a"), await after_reply("0"))


async def of_raw_text(supervisor: Supervisor, text: str, *, is_first: bool) -> list[int]:
    """Return the tokens of text that is appended with no template."""
    if not text:
        raise RejectedInput("the text is empty, so it gives no tokens")
    if is_first:
        return supervisor.info.opening_tokens + await supervisor.tokenize(text)
    # SentencePiece puts a space before a text. After a line break, which joins with nothing there, it does not.
    line_break = await supervisor.tokenize("\n")
    after_line_break = await supervisor.tokenize(f"\n{text}")
    if after_line_break[: len(line_break)] == line_break:
        return after_line_break[len(line_break) :]
    return await supervisor.tokenize(text)
