"""The fields and rules that the native and OpenAI requests share."""

from typing import Annotated, TypeAlias

from msgspec import Meta

from prism.serve.refusals import Refusal
from prism.serve.settings import MAX_BATCH

Natural: TypeAlias = Annotated[int, Meta(ge=0)]
Temperature: TypeAlias = Annotated[float, Meta(ge=0, le=3.4028234663852886e38)]  # finite as a 32-bit float
Salt: TypeAlias = Annotated[str, Meta(max_length=1024, description="Prefixes are reused only under the same salt.")]
HOTTEST = 3e38  # what the sampler takes; at either, every token is equally likely


def clamped(count: int | None) -> int | None:
    """A count too large for any context or vocabulary means the same as the largest that a call takes."""
    return None if count is None else min(count, 2**31 - 1)


def check_single(n: int | None) -> None:
    if n not in (None, 1):
        raise Refusal(422, "n must be 1; send separate requests for more replies", "n")


def check_batch(name: str, size: int) -> None:
    if not 0 < size <= MAX_BATCH:
        raise Refusal(400, f"{name} must have from 1 to {MAX_BATCH} entries, not {size}", name)
