"""Clients that hold a connection or a body, and then do nothing."""

import asyncio
import json
import select
import socket
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import anyio
import httpx
import psutil
import pytest

from prism.serve.connections import allow_descriptors
from tests.support.processes import eventually, wait_until
from tests.support.server import chat_body, client_of, scrape, serving

CHAT = "/v1/chat/completions"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def head(route, length):
    lines = [f"POST {route} HTTP/1.1", "Host: localhost", "Content-Type: application/json", f"Content-Length: {length}"]
    return "\r\n".join([*lines, "", ""]).encode()


def has_news(connection):
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def opened(url, data=b""):
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)  # so that an unread reply soon blocks
            connection.settimeout(30)
            connection.connect(("127.0.0.1", urlsplit(str(url)).port))
            connection.sendall(data)
            return connection

        yield opened


async def test_a_flood_of_connections_leaves_room_for_health_checks_and_actors(tiny, connect):
    allow_descriptors()
    with serving(tiny, "--max-sessions", 16, "--drain-timeout", 0, open_files=256) as server:
        for opening in (b"", b"GET /hea", HEALTH, head(CHAT, 100) + b"{"):
            for _ in range(270):
                connect(server.url, opening)
            assert httpx.get(f"{server.url}/health", trust_env=False).status_code == 200
        async with client_of(server.url) as client:
            bodies = [chat_body(cache_salt=str(number)) for number in range(16)]  # each needs a new actor
            replies = await asyncio.gather(*(client.post(CHAT, json=body) for body in bodies))
        assert {reply.status_code for reply in replies} == {200}
        assert not server.events("actor_not_started")


async def test_queued_requests_cannot_take_every_connection(slow):
    with serving(slow, "--max-sessions", 1, "--max-connections", 8, "--drain-timeout", 0) as server:
        async with client_of(server.url) as client, anyio.create_task_group() as group:
            for queued in range(7):
                group.start_soon(lambda: client.post(CHAT, json=chat_body(max_tokens=None, ignore_eos=True)))
                while (status := (await client.get("/status")).json())["busy"] + status["queued"] <= queued:
                    await anyio.sleep(0.01)
            assert (await client.post(CHAT, json=chat_body())).status_code == 503
            assert httpx.get(f"{server.url}/health", trust_env=False).status_code == 200
            group.cancel_scope.cancel()


def test_a_client_gets_only_so_long_for_headers_a_body_or_reading(tiny, connect):
    with serving(tiny, "--client-timeout", 0.5) as server:
        process = psutil.Process(server.pid)
        text = json.dumps({"text": "x" * 2_000_000}).encode()
        deaf = connect(server.url, head("/tokenize", len(text)) + text)
        silent = connect(server.url)
        stalled = connect(server.url, head(CHAT, 100) + b"{")
        trickle = connect(server.url, b"GET /health HTTP/1.1\r\nX: ")

        def is_cut_off():
            with suppress(ConnectionError):
                trickle.send(b"x")
            return has_news(trickle)

        wait_until(is_cut_off)
        assert silent.recv(1) == b""
        assert stalled.recv(100).startswith(b"HTTP/1.1 408")
        wait_until(lambda: has_news(deaf))
        wait_until(lambda: deaf.getsockname() not in [one.raddr for one in process.net_connections()])


async def test_stalled_uploads_give_way_to_newer_ones(served, tiny, connect):
    async with served(tiny, {"max_body": "128KiB", "body_memory": "256KiB"}) as (_, client):
        stalled = []
        for _ in range(8):
            stalled.append(connect(client.base_url, head(CHAT, 130_000) + b" " * 120_000))
            await client.get("/health")
        await eventually(lambda: sum(map(has_news, stalled)) == 5)
        assert [one.recv(12) for one in stalled[:5]] == [b"HTTP/1.1 503"] * 5
        assert (await client.post(CHAT, json=chat_body(user="u" * 120_000))).status_code == 200
        for connection in stalled:
            connection.close()


async def test_queued_bodies_count_until_they_end_and_never_shut_out_small_ones(served, tiny):
    async with served(tiny, {"max_body": "128KiB", "body_memory": "256KiB"}, max_sessions=1) as (supervisor, client):
        large = chat_body(metadata=[0] * 5000)  # small as text, but not once it has been parsed
        async with supervisor.session():
            waiting = [asyncio.ensure_future(client.post(CHAT, json=body)) for body in (large, large)]
            await eventually(lambda: supervisor.status().queued == 2)
            assert (await client.post(CHAT, json=large)).status_code == 503
            waiting.append(asyncio.ensure_future(client.post(CHAT, json=chat_body())))
            await eventually(lambda: supervisor.status().queued == 3)
        assert [reply.status_code for reply in await asyncio.gather(*waiting)] == [200] * 3
        assert (await client.post(CHAT, json=large)).status_code == 200
        assert (await scrape(client))["prism_requests_in_flight"] == 0
