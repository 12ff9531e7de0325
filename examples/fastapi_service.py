"""Prism inside a FastAPI service. From the repository's root:

PRISM_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct uvicorn examples.fastapi_service:app
"""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel

import prism

TIMEOUT = 60
STATUSES = {prism.RejectedInput: 400, prism.Overloaded: 503, prism.DeadlineExceeded: 504}


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with prism.Supervisor(os.environ["PRISM_MODEL"], max_sessions=8, max_queue=32) as app.state.supervisor:
        yield


app = FastAPI(lifespan=lifespan)


class Question(BaseModel):
    messages: list[dict[str, Any]]
    max_tokens: int = 256


def describe(error: Exception) -> tuple[int, dict[str, str]]:
    """A fault's own text can hold paths, so a client gets only the fact."""
    status = next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 500)
    return status, {"error": "the model failed on this request" if status == 500 else str(error)}


@app.exception_handler(prism.PrismError)
async def refuse(request: Request, error: Exception) -> JSONResponse:
    status, body = describe(error)
    return JSONResponse(body, status, {"retry-after": "1"} if status == 503 else None)


@app.post("/chat")
async def chat(question: Question, request: Request) -> prism.Message:
    reply = await request.app.state.supervisor.chat(question.messages, max_tokens=question.max_tokens, timeout=TIMEOUT)
    return reply.message


async def opened(question: Question, request: Request) -> AsyncIterator[prism.Stream]:
    """FastAPI leaves this block however the response ends, which stops the work if the client has gone."""
    supervisor = request.app.state.supervisor
    async with supervisor.stream(question.messages, max_tokens=question.max_tokens, timeout=TIMEOUT) as events:
        yield events


@app.post("/stream")
async def stream(events: Annotated[prism.Stream, Depends(opened)]) -> StreamingResponse:
    """The status is sent with the first line, so the first event is awaited here, where an error can still set it."""
    first = await anext(events, None)

    async def lines() -> AsyncIterator[str]:
        event = first
        try:
            while event is not None:
                if isinstance(event, prism.TextDelta):
                    yield json.dumps({"text": event.text}) + "\n"
                event = await anext(events, None)
        except prism.PrismError as error:
            yield json.dumps(describe(error)[1]) + "\n"

    return StreamingResponse(lines(), media_type="application/x-ndjson")
