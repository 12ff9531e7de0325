"""The life of a server process: answer at once, load the model, serve, and drain on a signal."""

import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import anyio
import uvicorn
from anyio.abc import TaskGroup

from prism.actors.log import log
from prism.errors import PrismError
from prism.serve.app import App
from prism.serve.connections import KEEP_ALIVE_SECONDS, HttpConnection
from prism.serve.listening import url_of


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # uvicorn would raise the signal again before the model had been closed


class HttpServer:
    """Runs an `App` on uvicorn, on a socket that is already listening."""

    def __init__(
        self, app: App, listener: socket.socket, *, max_connections: int, client_timeout: float, drain_timeout: float
    ) -> None:
        protocol: Any = partial(HttpConnection, limit=max_connections, client_timeout=client_timeout)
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
        self._uvicorn = _Uvicorn(config)
        self._app = app
        self._listener = listener
        self._drain_timeout = drain_timeout
        self._signals_received: list[signal.Signals] = []
        self._is_loaded = False

    async def run(self, model: AbstractAsyncContextManager[object], on_loaded: Callable[[], None]) -> signal.Signals:
        """Enter `model` and serve until SIGTERM or SIGINT, which is returned. A second signal cuts the drain short."""
        drained = anyio.Event()
        loading = anyio.CancelScope()
        failure: PrismError | None = None
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with anyio.create_task_group() as group:
                group.start_soon(self._serve, drained)
                group.start_soon(self._handle_signals, signals, group, loading)
                log().info("listening", url=url_of(self._listener))
                try:
                    with loading:
                        async with model:
                            self._is_loaded = True
                            on_loaded()
                            log().info("ready", url=url_of(self._listener))
                            await drained.wait()
                except PrismError as error:
                    failure = error  # raised outside the task group, which would wrap it
                    group.start_soon(self._drain, 0)
                await drained.wait()
                group.cancel_scope.cancel()
        if failure:
            raise failure
        log().info("stopped")
        return self._signals_received[0]

    async def _serve(self, drained: anyio.Event) -> None:
        await self._uvicorn.serve([self._listener])
        drained.set()

    async def _handle_signals(
        self, signals: AsyncIterator[signal.Signals], group: TaskGroup, loading: anyio.CancelScope
    ) -> None:
        async for received in signals:
            seconds = 0 if self._signals_received else self._drain_timeout
            log().info("draining", signal=received.name, secs=seconds)
            self._signals_received.append(received)
            group.start_soon(self._drain, seconds)
            if not self._is_loaded:
                loading.cancel()

    async def _drain(self, seconds: float) -> None:
        self._app.drain(seconds)
        self._uvicorn.should_exit = True
        await anyio.sleep(seconds + 1)
        for connection in list(self._uvicorn.server_state.connections):  # their clients have stopped reading
            connection.transport.abort()
