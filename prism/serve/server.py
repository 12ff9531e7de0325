"""The life of a server process: answer at once, load, serve, and on a signal drain and leave."""

import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import anyio
import uvicorn

from prism.actors.log import log
from prism.errors import PrismError
from prism.serve.app import App
from prism.serve.connections import KEEP_ALIVE_SECONDS, Connection
from prism.serve.listening import url_of


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # it would raise the signal again before the model had been closed


async def run(
    app: App,
    model: AbstractAsyncContextManager[object],
    listener: socket.socket,
    drain_secs: float,
    on_loaded: Callable[[], None],
    *,
    max_connections: int,
    client_timeout: float,
) -> int:
    """Serve until SIGTERM or SIGINT, and give that signal. A second one cuts the drain short."""
    protocol: Any = partial(Connection, limit=max_connections, client_timeout=client_timeout)
    config = uvicorn.Config(
        app,
        http=protocol,  # on h11, since httptools would take a header of any size
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    server, drained, loading = _Uvicorn(config), anyio.Event(), anyio.CancelScope()
    received: list[int] = []
    failure: PrismError | None = None
    loaded = False

    async def listen() -> None:
        await server.serve([listener])
        drained.set()

    async def stop(seconds: float) -> None:
        app.drain(seconds)
        server.should_exit = True
        await anyio.sleep(seconds + 1)
        for connection in list(server.server_state.connections):  # whose clients have stopped reading
            connection.transport.abort()

    async def obey(signals: AsyncIterator[signal.Signals]) -> None:
        async for number in signals:
            log().info("draining", signal=number.name, secs=(seconds := 0 if received else drain_secs))
            received.append(number)
            group.start_soon(stop, seconds)
            if not loaded:
                loading.cancel()

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with anyio.create_task_group() as group:
            group.start_soon(listen)
            group.start_soon(obey, signals)
            log().info("listening", url=url_of(listener))
            try:
                with loading:
                    async with model:
                        loaded = True
                        on_loaded()
                        log().info("ready", url=url_of(listener))
                        await drained.wait()
            except PrismError as error:
                failure = error
                group.start_soon(stop, 0)
            await drained.wait()
            group.cancel_scope.cancel()
    if failure:
        raise failure
    log().info("stopped")
    return received[0]
