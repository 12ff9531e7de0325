"""The native API: tokenizing, and continuing raw text."""

import codecs
from typing import Annotated

import msgspec
from msgspec import Meta

from prism.options.calls import CallOptions
from prism.replies import Event, Token
from prism.serve.backend import Events
from prism.serve.call import Call, sse
from prism.serve.fields import HOTTEST, Natural, Salt, Temperature, check_batch, check_single, clamped
from prism.serve.refusals import Refusal
from prism.serve.service import DEFAULT_MODEL, Service

_FIXED_SEED = 42  # the format says that replies repeat when no seed is given


class Model(msgspec.Struct):
    id: str
    name: str
    description: str
    format: str
    loaded: bool


class Models(msgspec.Struct):
    models: list[Model]


async def models(call: Call) -> Models:
    """The model that is served."""
    info = call.backend.info
    description = f"{info.architecture}, {info.quant}, {info.context} tokens of context"
    return Models([Model(DEFAULT_MODEL, call.service.model_name, description, "gguf", True)])


class TokenizeRequest(msgspec.Struct):
    text: str
    special: bool = False
    model_id: str | None = None


class BatchTokenizeRequest(msgspec.Struct):
    texts: list[str]
    special: bool = False


class Tokenized(msgspec.Struct):
    token_ids: list[int]
    num_tokens: int


class BatchTokenized(msgspec.Struct):
    results: list[Tokenized]


async def tokenize(call: Call, body: TokenizeRequest) -> Tokenized:
    """The ids of a text, with no opening token."""
    call.service.check_model(body.model_id)
    ids = await call.backend.tokenize(body.text, special=body.special)
    return Tokenized(ids, len(ids))


async def batch_tokenize(call: Call, body: BatchTokenizeRequest) -> BatchTokenized:
    """The ids of several texts."""
    check_batch("texts", len(body.texts))
    return BatchTokenized([await tokenize(call, TokenizeRequest(text, body.special)) for text in body.texts])


class _Generation(msgspec.Struct, kw_only=True):
    max_tokens: Natural = 50
    temperature: Temperature = 1.0
    strategy: Annotated[str, Meta(examples=["greedy", "top_k", "top_p"])] = "greedy"
    top_k: Natural = 50
    top_p: float = 0.9
    seed: Annotated[Natural, Meta(extra_json_schema={"maximum": 2**64 - 1})] | None = None
    n: int = 1
    special: bool = False
    cache_salt: Salt | None = None

    def options(self, service: Service) -> CallOptions:
        check_single(self.n)
        if (seed := _FIXED_SEED if self.seed is None else self.seed) >= 2**64:
            raise Refusal(422, "seed must be a whole number below 2**64")
        strategy = self.strategy if self.temperature else "greedy"
        if strategy not in ("greedy", "top_k", "top_p"):
            raise Refusal(400, f"strategy must be greedy, top_k or top_p, not {strategy!r:.60}")
        if strategy == "top_p" and not 0 < self.top_p <= 1:
            raise Refusal(400, f"top_p must be above 0 and at most 1, not {self.top_p}")
        return CallOptions(
            max_tokens=clamped(self.max_tokens),
            temperature=0 if strategy == "greedy" else min(self.temperature, HOTTEST),
            top_k=clamped(self.top_k) if strategy == "top_k" else 0,
            top_p=self.top_p if strategy == "top_p" else 1,
            min_p=0,
            repeat_penalty=1,
            seed=seed,
            special=service.parses_control_tokens(self.special, default=False),
        )


class GenerateRequest(_Generation):
    prompt: str
    model_id: str | None = None


class BatchGenerateRequest(_Generation):
    prompts: list[str]


class Generated(msgspec.Struct):
    token_ids: list[int]
    text: str
    num_generated: int


class BatchGenerated(msgspec.Struct):
    results: list[Generated]


async def _generate(call: Call, prompt: str, body: _Generation) -> Generated:
    backend = call.backend
    options = body.options(call.service)
    reply = await call.generate(backend.stream_complete(prompt, cache_salt=call.salt(body.cache_salt), **options))
    # Only now is the prompt known to be short, so that it cannot hold up the one actor that tokenizes for everybody.
    ids = await backend.tokenize(prompt, special=body.special)
    if len(ids) < reply.stats.prompt_tokens:  # the prompt did not spell out its own opening token
        ids = backend.info.opening_tokens + ids
    ids += reply.token_ids
    return Generated(ids, reply.content, len(reply.token_ids))


async def generate(call: Call, body: GenerateRequest) -> Generated:
    """Continue a text. `token_ids` is the prompt followed by the reply."""
    call.service.check_model(body.model_id)
    return await _generate(call, body.prompt, body)


async def batch_generate(call: Call, body: BatchGenerateRequest) -> BatchGenerated:
    """Continue several texts side by side, each with the same settings and seed."""
    check_batch("prompts", len(body.prompts))
    return BatchGenerated(await call.side_by_side(lambda prompt: _generate(call, prompt, body), body.prompts))


async def stream_generate(call: Call, body: GenerateRequest) -> None:
    """Continue a text, as a `token` event for each token and then a `done` or an `error` event."""
    call.service.check_model(body.model_id)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    held: list[tuple[int, str]] = []  # a token that ends inside a character, in case no other follows

    def released(tail: str = "") -> bytes:
        data = b"".join(sse({"token_id": token, "text": text + tail}, "token") for token, text in held)
        held.clear()
        return data

    async def pass_on(event: Event, _: Events) -> None:
        if isinstance(event, Token):
            data = released()
            held.append((event.id, decoder.decode(event.piece)))
            if data := data if decoder.getstate()[0] else data + released():
                await call.write(data)

    options = body.options(call.service) | {"tokens": True}
    stream = call.backend.stream_complete(body.prompt, cache_salt=call.salt(body.cache_salt), **options)
    reply = await call.generate(stream, pass_on)
    done = sse({"num_generated": len(reply.token_ids)}, "done")
    await call.write(released(decoder.decode(b"", final=True)) + done, last=True)
