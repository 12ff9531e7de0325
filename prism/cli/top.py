"""`prism top`"""

import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import httpx2
import msgspec
from cyclopts import Parameter, validators
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from prism.cli.terminal import harmless
from prism.errors import PrismError, RejectedInput
from prism.serve.keys import gather_keys
from prism.serve.overview import Overview, SessionRow

_COLOURS = {"ok": "green", "running": "green", "idle": "dim", "waiting": "yellow", "cancelling": "yellow"}
_HEADER_LINES = 7


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _state(name: str) -> Text:
    return Text(name, _COLOURS.get(name, "red"))


def _fetch(client: httpx2.Client) -> Overview:
    try:
        response = client.get("/status")
    except httpx2.HTTPError as error:
        raise PrismError(f"the server does not answer: {error}") from None
    if response.status_code in (401, 403):
        raise RejectedInput(f"the server refused: {response.text:.200}")
    if response.status_code == 503:
        raise PrismError("the server is loading its model, or shutting down")
    try:
        return msgspec.json.decode(response.content, type=Overview)
    except msgspec.DecodeError:
        raise RejectedInput(f"{response.url} is not the status of a Prism server") from None


def _sessions(now: Overview, before: Overview, seconds: float, most: int) -> Table:
    def made(session: SessionRow) -> int:
        return max(0, session.generated_tokens - earlier.get((session.replica, session.id, session.pid), 0))

    earlier = {(one.replica, one.id, one.pid): one.generated_tokens for one in before.sessions}
    replicas = ["REPLICA"] * any(session.replica for session in now.sessions)
    faults = ["FAULT"] * any(session.fault for session in now.sessions)
    numbers = (Column(title, justify="right") for title in ("PID", "TOKENS/S", "CONTEXT", "MEMORY"))
    table = Table(*replicas, Column("ID", justify="right"), "STATE", *numbers, *faults, box=None, pad_edge=False)
    for column in table.columns:
        column.no_wrap = True
    for session in sorted(now.sessions, key=lambda session: session.state == "idle")[:most]:
        table.add_row(
            *[harmless(session.replica or "")] * len(replicas),
            str(session.id),
            _state(session.state),
            str(session.pid),
            f"{made(session) / seconds:.1f}",
            f"{session.tokens:,} ({session.tokens / now.context:.0%})",
            _size(session.memory),
            *[harmless(session.fault or "")] * len(faults),
        )
    return table


def _view(now: Overview, before: Overview, height: int | None) -> RenderableType:
    if now.health.uptime_sec < before.health.uptime_sec:  # it was restarted
        before = now
    seconds = max(now.health.uptime_sec - before.health.uptime_sec, 1e-3)
    tokens, requests = now.generated_tokens - before.generated_tokens, now.requests - before.requests
    faults = ", ".join(f"{count} {cause}" for cause, count in now.faults.items() if count)
    uptime = timedelta(seconds=int(now.health.uptime_sec))
    lines = [
        Text.assemble((harmless(now.model), "bold"), "  ", _state(now.health.status), f"  up {uptime}"),
        Text(
            f"{tokens / seconds:.1f} tokens/s on {now.threads} threads   "
            f"{requests / seconds:.1f} requests/s   {now.requests:,} in all, {now.failed:,} failed"
        ),
        Text(
            f"{now.busy} of {now.max_sessions} sessions busy   {now.queued} queued   "
            f"memory {_size(now.memory_used)} of {_size(now.memory)}"
        ),
        Text(harmless(f"faults: {faults or 'none'}"), "red" if faults else ""),
    ]
    for line in lines:
        line.no_wrap, line.overflow = True, "ellipsis"
    most = max(1, height - _HEADER_LINES) if height else len(now.sessions)
    rest = [Text(f"and {hidden} more", "dim")] if (hidden := len(now.sessions) - most) > 0 else []
    return Group(*lines, "", _sessions(now, before, seconds, most), *rest)


def top(
    url: str = "http://127.0.0.1:8000",
    *,
    uds: Path | None = None,
    api_key: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    api_key_file: Path | None = None,
    interval: Annotated[float, Parameter(validator=validators.Number(gte=0.1, lte=3600))] = 1,
    once: bool = False,
) -> None:
    """Watch a running server's sessions. Ctrl-C leaves.

    Parameters
    ----------
    url
        The server's address.
    uds
        Reach it through this Unix socket.
    api_key
        One of the server's keys, whose sessions are shown. Its admin key shows all.
    api_key_file
        The server's key file. The first key is used.
    interval
        The seconds between looks, over which rates are measured.
    once
        Print one view and exit, as it does when stdout is not a terminal.
    """
    keys = gather_keys(api_key, api_key_file)
    headers = {"authorization": f"Bearer {keys[0]}"} if keys else {}
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    transport = httpx2.HTTPTransport(uds=str(uds) if uds else None)
    try:
        client = httpx2.Client(base_url=url, headers=headers, transport=transport)
    except httpx2.InvalidURL as error:
        raise RejectedInput(f"{url!r} is not an address: {error}") from None
    console = Console(markup=False, highlight=False, emoji=False)
    with client:
        if once or not sys.stdout.isatty():
            first = _fetch(client)
            time.sleep(interval)
            return console.print(_view(_fetch(client), first, None))
        with Live(console=console, screen=True, auto_refresh=False) as live:
            before: Overview | None = None
            while True:
                try:
                    now = _fetch(client)
                    live.update(_view(now, before or now, console.height), refresh=True)
                    before = now
                except RejectedInput:
                    raise
                except PrismError as error:
                    live.update(Text(harmless(f"Waiting for {uds or url}: {error}"), "yellow"), refresh=True)
                time.sleep(interval)
