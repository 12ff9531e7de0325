"""The native routes that continue raw text."""

import codecs
from typing import TYPE_CHECKING, Annotated, cast

import msgspec
from msgspec import Meta

from prism.options.calls import CallOptions
from prism.options.sampling import neutral_sampling
from prism.replies import Event, Token
from prism.serve.backend import BackendStream
from prism.serve.exchange import HttpExchange
from prism.serve.fields import (
    Natural,
    Salt,
    check_batch_size,
    check_one_reply,
    clamp_count,
    given_sampling,
    sampling_field,
    sampling_fields_base,
)
from prism.serve.model_calls import run_batch, run_call
from prism.serve.refusals import Refusal
from prism.serve.service import Service
from prism.serve.sse import sse

EXAMPLE = {"prompt": "One, two,", "max_tokens": 8}
_DEFAULT_SEED = 42  # the format says that replies repeat when no seed is given

if TYPE_CHECKING:  # a type checker cannot follow a type that a function makes
    _Temperature = float
    _TopK = int
    _TopP = float
else:
    _Temperature = sampling_field("temperature")
    _TopK = sampling_field("top_k")
    _TopP = sampling_field("top_p", Meta())  # only the strategy that reads it may check it


class _GenerateFields(sampling_fields_base(limits={}, aliases={}), kw_only=True):  # type: ignore[misc, call-arg]
    """The format gives three sampling options defaults of its own. The others are off unless a request sets them."""

    temperature: _Temperature = 1.0
    """0 is greedy, whatever the strategy is."""
    top_k: _TopK = 50
    """Only the strategy `top_k` reads it."""
    top_p: _TopP = 0.9
    """Only the strategy `top_p` reads it."""
    strategy: Annotated[str, Meta(examples=["greedy", "top_k", "top_p"])] = "greedy"
    """It chooses between greedy decoding and sampling with one of the two filters."""
    max_tokens: Natural = 50
    """The most tokens to generate."""
    seed: Annotated[Natural, Meta(extra_json_schema={"maximum": 2**64 - 1})] | None = None
    """The same seed gives the same reply. The default is fixed."""
    n: int = 1
    """The number of replies, which must be 1."""
    special: bool = False
    """Whether spellings of control tokens in a prompt become those tokens."""
    cache_salt: Salt | None = None
    """Cached prefixes are shared only between requests with the same salt."""

    def call_options(self, service: Service) -> CallOptions:
        """Return the options of the model call, or raise a `Refusal`."""
        check_one_reply(self.n)
        seed = _DEFAULT_SEED if self.seed is None else self.seed
        if seed >= 2**64:
            raise Refusal(422, "seed must be a whole number below 2**64")
        return self._sampling() | CallOptions(
            max_tokens=clamp_count(self.max_tokens),
            seed=seed,
            special=service.parses_control_tokens(self.special, default=False),
        )

    def _sampling(self) -> CallOptions:
        strategy = "greedy" if self.temperature == 0 else self.strategy
        if strategy not in ("greedy", "top_k", "top_p"):
            raise Refusal(400, f"strategy must be greedy, top_k or top_p, not {strategy!r:.60}")
        if strategy == "top_p" and not 0 < self.top_p <= 1:
            raise Refusal(400, f"top_p must be above 0 and at most 1, not {self.top_p}")
        given = given_sampling(self, aliases={})
        if strategy == "greedy":
            given["temperature"] = 0
        for name in ("top_k", "top_p"):
            if name != strategy:
                del given[name]
        return cast("CallOptions", {**neutral_sampling(), **given})


class GenerateRequest(_GenerateFields):
    """A text to continue."""

    prompt: str
    """The text, to which no chat template is applied."""
    model_id: str | None = None
    """The model, which need not be named."""


class BatchGenerateRequest(_GenerateFields):
    """Several texts to continue."""

    prompts: list[str]
    """The texts, to which no chat template is applied."""


class GenerateResponse(msgspec.Struct):
    """The continuation of a text."""

    token_ids: list[int]
    """The prompt's tokens, followed by the generated ones."""
    text: str
    """The generated text alone."""
    num_generated: int
    """How many tokens were generated."""


class BatchGenerateResponse(msgspec.Struct):
    """The continuations of several texts."""

    results: list[GenerateResponse]
    """One result for each prompt, in order."""


async def _continue(exchange: HttpExchange, prompt: str, body: _GenerateFields) -> GenerateResponse:
    backend = exchange.backend
    options = body.call_options(exchange.service)
    call = backend.stream_complete(prompt, cache_salt=exchange.cache_salt(body.cache_salt), **options)
    reply = await run_call(exchange, call)
    # Only now is the prompt known to be short, so that it cannot hold up the one actor that tokenizes for everybody.
    prompt_ids = await backend.tokenize(prompt, special=body.special)
    if len(prompt_ids) < reply.stats.prompt_tokens:  # the prompt did not spell out its own opening token
        prompt_ids = backend.info.opening_tokens + prompt_ids
    return GenerateResponse(prompt_ids + reply.token_ids, reply.content, len(reply.token_ids))


async def generate(exchange: HttpExchange, body: GenerateRequest) -> GenerateResponse:
    """Continue a text. `token_ids` is the prompt followed by the reply."""
    exchange.service.check_model(body.model_id)
    return await _continue(exchange, body.prompt, body)


async def batch_generate(exchange: HttpExchange, body: BatchGenerateRequest) -> BatchGenerateResponse:
    """Continue several texts concurrently, each with the same options and seed."""
    check_batch_size("prompts", len(body.prompts))
    results = await run_batch(exchange, lambda prompt: _continue(exchange, prompt, body), body.prompts)
    return BatchGenerateResponse(results)


class _TokenEvents:
    """Encodes a `token` event for each token.

    A token that ends inside a character is held back. If it turns out to be the last, its text must end with U+FFFD.
    """

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held: tuple[int, str] | None = None

    def add(self, token: Token) -> bytes:
        """Returns the events that are now ready."""
        events = self._release()
        self._held = (token.id, self._decoder.decode(token.piece))
        undecoded_bytes, _ = self._decoder.getstate()
        if not undecoded_bytes:
            events += self._release()
        return events

    def finish(self) -> bytes:
        """Returns the event that was held back, if there is one."""
        return self._release(self._decoder.decode(b"", final=True))

    def _release(self, more_text: str = "") -> bytes:
        if self._held is None:
            return b""
        token_id, text = self._held
        self._held = None
        return sse({"token_id": token_id, "text": text + more_text}, "token")


async def stream_generate(exchange: HttpExchange, body: GenerateRequest) -> None:
    """Continue a text, as a `token` event for each token and then a `done` or an `error` event."""
    exchange.service.check_model(body.model_id)
    options = body.call_options(exchange.service)
    options["tokens"] = True
    token_events = _TokenEvents()

    async def on_event(event: Event, _: BackendStream) -> None:
        if isinstance(event, Token) and (data := token_events.add(event)):
            await exchange.write(data)

    call = exchange.backend.stream_complete(body.prompt, cache_salt=exchange.cache_salt(body.cache_salt), **options)
    reply = await run_call(exchange, call, on_event)
    done = sse({"num_generated": len(reply.token_ids)}, "done")
    await exchange.write(token_events.finish() + done, last=True)
