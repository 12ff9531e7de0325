"""The `prism top` command."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from prism.serve.keys import gather_keys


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
        The seconds between updates, over which rates are measured.
    once
        Print one view and exit, as it does when stdout is not a terminal.
    """
    from prism.cli.top_polling import watch  # `prism --help` need not wait for aiohttp

    keys = gather_keys(api_key, api_key_file)
    watch(url, uds, keys[0] if keys else None, interval, once=once)
