"""The native routes that turn text into token ids."""

import msgspec

from prism.serve.exchange import HttpExchange
from prism.serve.fields import check_batch_size


class TokenizeRequest(msgspec.Struct):
    """A text to tokenize."""

    text: str
    """The text, to which no chat template is applied."""
    special: bool = False
    """Whether spellings of control tokens become those tokens."""
    model_id: str | None = None
    """The model, which need not be named."""


class BatchTokenizeRequest(msgspec.Struct):
    """Several texts to tokenize."""

    texts: list[str]
    """The texts, to which no chat template is applied."""
    special: bool = False
    """Whether spellings of control tokens become those tokens."""


class TokenizeResponse(msgspec.Struct):
    """The tokens of a text."""

    token_ids: list[int]
    """Their ids."""
    num_tokens: int
    """How many there are."""


class BatchTokenizeResponse(msgspec.Struct):
    """The tokens of several texts."""

    results: list[TokenizeResponse]
    """One result for each text, in order."""


async def tokenize(exchange: HttpExchange, body: TokenizeRequest) -> TokenizeResponse:
    """Give the token ids of a text, with no opening token."""
    exchange.service.check_model(body.model_id)
    ids = await exchange.backend.tokenize(body.text, special=body.special)
    return TokenizeResponse(ids, len(ids))


async def batch_tokenize(exchange: HttpExchange, body: BatchTokenizeRequest) -> BatchTokenizeResponse:
    """Give the token ids of several texts."""
    check_batch_size("texts", len(body.texts))
    return BatchTokenizeResponse([await tokenize(exchange, TokenizeRequest(text, body.special)) for text in body.texts])
