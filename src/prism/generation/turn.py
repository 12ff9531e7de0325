"""One call, from its prompt to its reply."""

import time
from contextlib import suppress

from numpy.random import default_rng

from prism.errors import ContextOverflow, ModelError, RejectedInput
from prism.generation.cache import TokenCache, common_length
from prism.generation.control import Control, Interrupted
from prism.generation.reader import ReplyReader
from prism.generation.runtime import Runtime
from prism.generation.sampler import Sampler
from prism.messages import Message, Prompt
from prism.options import Options
from prism.replies import FinishReason, Reply, Stats, joined


class Generator:
    """Runs one sequence's calls. Its cache is only ever a shortcut: no result depends on what it holds."""

    def __init__(self, runtime: Runtime, cache: TokenCache, control: Control) -> None:
        self._runtime, self._cache, self._control = runtime, cache, control
        self._earlier, self._earlier_tokens = Prompt(), 0  # the prompt that filled the cache

    def _render(self, messages: list[Message]) -> str:
        with self._control.bounded():
            return self._runtime.template.render(messages)

    def encode(self, prompt: Prompt) -> tuple[list[int], str | None]:
        """The prompt's tokens, and its text if it is a conversation."""
        tokenizer = self._runtime.tokenizer
        if prompt.messages:
            rendered = self._render(prompt.messages)
            return tokenizer.encode_marked(rendered), rendered
        for token in prompt.tokens:
            if not 0 <= token < self._runtime.vocabulary:
                raise RejectedInput(f"token id {token} is outside the vocabulary of {self._runtime.vocabulary}")
        return (tokenizer.opening + tokenizer.encode(prompt.text) if prompt.text else prompt.tokens), None

    def lead_in(self, messages: list[Message], next_role: str) -> list[int]:
        """The tokens that `messages` give whatever the next message says."""
        one, other = (self.encode(Prompt([*messages, {"role": next_role, "content": text}]))[0] for text in "a0")
        return one[: common_length(one, other)]

    def _whole_overlap(self, prompt: Prompt, tokens: list[int]) -> int:
        """How many tokens lie in messages that the earlier prompt had too."""
        shared = self._earlier.overlap(prompt)
        if not shared:
            return 0
        if not prompt.messages:
            return self._earlier_tokens
        if shared == len(prompt.messages):
            return len(tokens)
        with suppress(RejectedInput, ModelError):
            return common_length(self.lead_in(prompt.messages[:shared], prompt.messages[shared]["role"]), tokens)
        return 0

    def _reuse(self, prompt: Prompt, tokens: list[int], borrowed: bool) -> int:
        """Cut the cache down to what this prompt may reuse. The last token is always computed, for its logits."""
        length = min(common_length(self._cache.tokens, tokens), len(tokens) - 1)
        if borrowed and length > self._cache.inherited:
            length = min(length, max(self._cache.inherited, self._whole_overlap(prompt, tokens)))
        self._cache.cut(length)
        self._earlier, self._earlier_tokens = prompt, len(tokens)
        return len(self._cache.tokens)

    def _marks(self, prompt: Prompt, tokens: list[int]) -> list[int]:
        """Where a later prompt is likely to part from this one: after its first message, or one of its last two.

        The template may rewrite all that follows the last, by dropping the reply's reasoning.
        """
        ends = [index + 1 for index, token in enumerate(tokens) if token in self._runtime.tokenizer.end_tokens]
        return [*ends[:1], *ends[-2:]] if prompt.messages and ends else [len(tokens) - 1]

    def generate(self, prompt: Prompt, options: Options, random_state: tuple[int, int], *, borrowed: bool) -> Reply:
        """An interruption gives the reply so far, or `Interrupted` if the prompt has not been read yet."""
        runtime, control, began = self._runtime, self._control, time.perf_counter()
        tokens, rendered = self.encode(prompt)
        if not tokens:
            raise RejectedInput("the prompt is empty")
        if len(tokens) > runtime.context:
            raise ContextOverflow(len(tokens), runtime.context)
        cached, context = self._reuse(prompt, tokens, borrowed), list(tokens)
        end = runtime.context if options.max_tokens is None else min(runtime.context, len(tokens) + options.max_tokens)
        sampler = Sampler(
            runtime.scores, options, default_rng(random_state), control.pace, runtime.tokenizer.suppressed
        )
        reader = ReplyReader(runtime.tokenizer, rendered, options.stop)
        reason: FinishReason = "length"
        prefilled, forwards = None, 0
        try:
            logits = self._cache.logits_after(context, control, self._marks(prompt, tokens))
            prefilled = time.perf_counter()
            while len(context) < end and not reader.stopped:
                if len(context) > len(tokens):
                    logits, forwards = self._cache.logits_after(context, control), forwards + 1
                token = sampler.choose(logits, context)
                if token in runtime.tokenizer.end_tokens and not options.ignore_eos:
                    reason = "stop"
                    break
                context.append(token)
                for event in reader.feed(token):
                    control.emit(event, len(context) - len(tokens))
            for event in [] if reader.stopped else reader.feed(None):
                control.emit(event, len(context) - len(tokens))
        except Interrupted:
            reason = "cancelled"
        ended = time.perf_counter()
        prefill_secs, decode_secs = (prefilled or ended) - began, ended - (prefilled or ended)
        stats = Stats(
            prompt_tokens=len(tokens),
            cached_tokens=cached,
            generated_tokens=len(context) - len(tokens),
            context_tokens=len(context),
            prefill_secs=prefill_secs,
            prefill_tok_s=(len(tokens) - cached) / max(prefill_secs, 1e-9),
            decode_secs=decode_secs,
            decode_tok_s=(len(context) - len(tokens)) / max(decode_secs, 1e-9),
            forwards=forwards,
        )
        reply = joined(reader.events, context[len(tokens) :], "stop" if reader.stopped else reason, stats)
        self._earlier = prompt.followed_by(reply.message)
        return reply
