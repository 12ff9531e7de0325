"""Write one reply, a token for each set of logits."""

from numpy.random import default_rng

from prism.generation.constraints import Constraint
from prism.generation.control import Control
from prism.generation.model import LoadedModel
from prism.generation.reader import ReplyReader
from prism.generation.sampler import Sampler
from prism.generation.token_policy import TokenPolicy
from prism.kernels.operations import Vector
from prism.options.calls import CallConfig
from prism.replies import Event, FinishReason, Token
from prism.text.calls.trailing import TrailingCalls
from prism.text.reasoning import ReasoningSplitter
from prism.text.template import ChatTemplate, UnfinishedMessage

_TAIL = 32  # tokens at the end of a prompt made by hand, in which to look for a reasoning marker


class ReplyWriter:
    """Samples a reply's tokens and emits its events. Construction refuses options that this model cannot honour."""

    def __init__(
        self,
        model: LoadedModel,
        control: Control,
        options: CallConfig,
        random_state: tuple[int, int],
        prompt: list[int],
        rendered: str | None,
        constraint: Constraint | None,
    ) -> None:
        """`rendered` is the chat prompt, or None for a raw one."""
        tokenizer = model.tokenizer
        template = model.tool_template if options.tools else model.template
        self._tokenizer = tokenizer
        self._control = control
        self._options = options
        self.context = list(prompt)
        self._prompt_tokens = len(prompt)
        self.end = model.room if options.max_tokens is None else min(model.room, len(prompt) + options.max_tokens)
        self._ended = False  # by the model
        model.check_ids(options.logit_bias, "logit_bias")
        self._sampler = Sampler(
            model.scores, options, default_rng(random_state), control.pace, tokenizer.suppressed, options.logit_bias
        )
        budget = None if options.think is None or options.think is True else int(options.think)
        self.reader = self._reader_for(template, rendered, may_reason=budget != 0, constrained=bool(constraint))
        self._policy = TokenPolicy(tokenizer, self.reader, constraint, budget)

    def _reader_for(
        self, template: ChatTemplate, rendered: str | None, *, may_reason: bool, constrained: bool
    ) -> ReplyReader:
        """A reader in the state that the prompt leaves the reply in."""
        tokenizer = self._tokenizer
        options = self._options
        calls = trailing = None
        tools = options.tools
        if tools:
            single = not options.parallel_tool_calls or options.forced_tool is not None
            calls = template.style(tools, single=single, leading=bool(options.formats))
            trailing = TrailingCalls(template.style(tools))
        continues = rendered.continues if isinstance(rendered, UnfinishedMessage) else None
        starts_text = rendered is not None and continues is None
        if options.parse and rendered is None:
            rendered = tokenizer.decode(self.context[-_TAIL:])
            starts_text = rendered.endswith("\n") or tokenizer.tokens[self.context[-1]] in tokenizer.marker_ids
        splitter = ReasoningSplitter(
            rendered, template.markers, reasons=template.has_markers and may_reason, continues=continues, calls=trailing
        )
        return ReplyReader(tokenizer, splitter, calls, options.stop, constrained=constrained, starts_text=starts_text)

    def _described(self, token: int, logits: Vector) -> Token:
        piece = self._tokenizer.piece
        if self._options.logprobs is None:
            return Token(token, piece(token))
        (_, logprob), *top = self._sampler.logprobs(logits, token, self._options.logprobs)
        return Token(token, piece(token), logprob, [Token(other, piece(other), value) for other, value in top])

    def _emit(self, events: list[Event]) -> None:
        self._control.emit(events, self._prompt_tokens, len(self.context) - self._prompt_tokens)

    def write(self, logits: Vector) -> bool:
        """Add the token that follows `context`, and say whether another is wanted."""
        options = self._options
        policy = self._policy
        if len(self.context) >= self.end:
            return False
        token = policy.forced(logits)
        if token is None:
            token = policy.chose(self._sampler.choose(logits, self.context, policy.allowed()))
        if token in self._tokenizer.end_tokens and not options.ignore_eos:
            self._ended = True
            return False
        described = [self._described(token, logits)] if options.tokens or options.logprobs is not None else []
        self.context.append(token)
        self._emit([*described, *self.reader.feed(token)])
        self._ended = policy.is_complete
        return len(self.context) < self.end and not self.reader.stopped and not self._ended

    def finish(self) -> FinishReason:
        """Emit the text that was held back, and say why the reply ended."""
        reader = self.reader
        if not reader.stopped:
            self._emit(reader.feed(None, cut=not self._ended))
        cut = not self._ended and not reader.stopped
        if reader.ends_with_calls(cut=cut):
            return "tool_calls"
        return "length" if cut else "stop"
