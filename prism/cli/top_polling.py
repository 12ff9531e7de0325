"""Poll a running server's `/status`, and show it."""

import sys
from pathlib import Path

import aiohttp
import anyio
import msgspec
from rich.console import Console
from rich.live import Live
from rich.text import Text

from prism.cli.terminal import harmless
from prism.cli.top_view import draw_overview
from prism.errors import PrismError, RejectedInput
from prism.serve.overview import Overview

_TIMEOUT = aiohttp.ClientTimeout(connect=5, sock_read=5)


class _ServerUnavailable(PrismError):
    """The server gave no status this time, but it may later."""


class _StatusClient:
    def __init__(self, url: str, uds: Path | None, api_key: str | None) -> None:
        if "://" not in url:
            url = f"http://{url}"
        self._url = url.rstrip("/").removesuffix("/v1")
        self._uds = uds
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.address = str(uds or self._url)

    async def fetch(self) -> Overview:
        status, body = await self._get("/status")
        if status in (401, 403):
            raise RejectedInput(f"the server refused: {body.decode(errors='replace'):.200}")
        if status == 503:
            raise _ServerUnavailable("the server is loading its model, or shutting down")
        try:
            return msgspec.json.decode(body, type=Overview)
        except msgspec.DecodeError:
            raise RejectedInput(f"{self._url}/status is not the status of a Prism server") from None

    async def _get(self, route: str) -> tuple[int, bytes]:
        connector = aiohttp.UnixConnector(str(self._uds)) if self._uds else None
        try:
            async with (
                aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=_TIMEOUT) as http,
                http.get(self._url + route, allow_redirects=False) as response,
            ):
                return response.status, await response.read()
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            raise RejectedInput(f"{self._url!r} is not an address, such as http://localhost:8000") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _ServerUnavailable(f"the server does not answer: {error}") from None
        except ValueError as error:  # a password in the URL as well as a key, for example
            raise RejectedInput(f"no request can be made: {error}") from None


async def _print_once(client: _StatusClient, console: Console, interval: float) -> None:
    before = await client.fetch()
    await anyio.sleep(interval)
    console.print(draw_overview(await client.fetch(), before))


async def _show_live(client: _StatusClient, console: Console, interval: float) -> None:
    before = None
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            try:
                now = await client.fetch()
            except _ServerUnavailable as error:
                live.update(Text(harmless(f"Waiting for {client.address}: {error}"), "yellow"), refresh=True)
            else:
                live.update(draw_overview(now, before or now, console.height), refresh=True)
                before = now
            await anyio.sleep(interval)


def watch(url: str, uds: Path | None, api_key: str | None, interval: float, *, once: bool) -> None:
    """Show the server's state until Ctrl-C. With `once`, or off a terminal, print it a single time."""
    client = _StatusClient(url, uds, api_key)
    console = Console(markup=False, highlight=False, emoji=False)
    if once or not sys.stdout.isatty():
        anyio.run(_print_once, client, console, interval)
    else:
        anyio.run(_show_live, client, console, interval)
