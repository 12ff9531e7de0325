import asyncio
import signal
import socket
import stat
import subprocess

import anyio
import httpx
import pytest

from tests.support.processes import is_gone
from tests.support.server import PRISM, chat_body, client_of, events_in, serving


async def generating(client, count):
    with anyio.fail_after(20):
        while sum(one["generated_tokens"] > 0 for one in (await client.get("/status")).json()["sessions"]) < count:
            await anyio.sleep(0.01)


async def test_sigterm_drains_up_to_its_limit_and_leaves_nothing(slow):
    with serving(slow, "--drain-timeout", 3, PRISM_API_KEY="hush-hush") as server:
        async with client_of(server.url, headers={"authorization": "Bearer hush-hush"}) as client:
            assert (await client.get("/", headers={"authorization": ""})).status_code == 401
            await client.get("/private-words")
            bodies = [{"max_tokens": 100}, {"max_tokens": None}, {"max_tokens": None, "stream": True}]
            requests = asyncio.gather(
                *(client.post("/v1/chat/completions", json=chat_body("private words", **one)) for one in bodies)
            )
            await generating(client, 3)
            family = server.family()
            server.process.terminate()
            short, endless, stream = await requests
        with pytest.raises(httpx.ConnectError):
            httpx.get(server.url, trust_env=False)
        assert short.json()["usage"]["completion_tokens"] == 100
        assert endless.status_code == 503 and events_in(stream.text)[-1][1]["error"]["code"] == "shutting_down"
        assert server.process.wait(10) == 0 and all(is_gone(child.pid) for child in family)
        log = server.log.read_text()
        assert len(server.events()) == log.count("\n") and {event["level"] for event in server.events()} == {"info"}
        assert not any(secret in log for secret in ("private", "hush", str(slow.parent)))
        assert {"id": short.headers["x-request-id"], "status": 200}.items() < server.events("request")[-3].items()


async def test_a_unix_socket_and_a_second_signal(slow, tmp_path):
    with socket.socket(socket.AF_UNIX) as abandoned:
        abandoned.bind(str(path := tmp_path / "s"))
    (keys := tmp_path / "keys").write_text("a\nb\n")
    with serving(slow, "--uds", path, "--served-model-name", "ours", "--api-key-file", keys) as server:
        assert stat.S_IMODE(path.stat().st_mode) == 0o660
        second = subprocess.run([PRISM, "serve", slow, "--uds", path], capture_output=True, check=False)
        assert second.returncode == 1 and b"in use" in second.stderr
        transport = httpx.AsyncHTTPTransport(uds=str(path))
        async with client_of("http://any", transport=transport, headers={"authorization": "Bearer b"}) as client:
            body = chat_body(model="ours", max_tokens=None)
            request = asyncio.ensure_future(client.post("/v1/chat/completions", json=body))
            await generating(client, 1)
            server.process.send_signal(signal.SIGINT)
            server.wait_for("draining")
            server.process.send_signal(signal.SIGINT)
            assert (await request).status_code == 503
        assert server.process.wait(5) == 130 and not path.exists()


def test_it_answers_while_loading_and_can_be_stopped_then(tiny, tmp_path):
    with serving(tiny, "--cache-dir", tmp_path, until="listening") as server:  # no kernel has been compiled there
        health = httpx.get(f"{server.url}/health", trust_env=False)
        assert (health.status_code, health.json()["status"]) == (503, "loading")
        family = server.family()
        server.process.terminate()
        assert server.process.wait(10) == 0 and all(is_gone(child.pid) for child in family)


def test_the_variables_of_a_kubernetes_service_are_not_options(tiny, tmp_path):
    links = {"PRISM_PORT": "tcp://10.0.0.7:80", "PRISM_PORT_80_TCP": "tcp://10.0.0.7:80", "PRISM_SERVICE_PORT": "80"}
    links |= {"PRISM_PORT_80_TCP_PORT": "80", "PRISM_RAY_PORT": "tcp://10.0.0.8:80", "PRISM_RAY_SERVICE_HOST": "h"}
    with serving(tiny, "--uds", tmp_path / "s", PRISM_SPECIAL="false", **links):
        transport = httpx.HTTPTransport(uds=str(tmp_path / "s"))
        with httpx.Client(transport=transport, base_url="http://any") as client:
            reply = client.post("/v1/completions", json={"model": "default", "prompt": "<|im_end|>", "max_tokens": 1})
        assert reply.json()["usage"]["prompt_tokens"] == 10


def test_mistakes_end_it_with_one_line(tiny, tmp_path):
    (kept := tmp_path / "file").write_text("not a socket")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, status, words in [
            ([tiny, "--host", "0.0.0.0"], 2, "needs --api-key"),
            ([tiny, "--port", 0, "--api-key", ""], 2, "empty"),
            ([tiny, "--port", 0, "--max-body", "big"], 2, "max_body"),
            ([tiny, "--port", 0, "--body-memory", "1MiB"], 2, "twice max_body"),
            ([tiny, "--port", 0, "--replicas", 2], 2, "--ray"),
            ([tiny, "--port", taken.getsockname()[1]], 1, "in use"),
            ([tiny, "--uds", kept], 1, "in use"),
            ([tmp_path / "absent.gguf", "--port", 0], 3, "No such file"),
        ]:
            command = [PRISM, "serve", "--log-level", "error", *map(str, arguments)]
            result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=30)
            assert (result.returncode, result.stderr.count("\n")) == (status, 1) and words in result.stderr
    assert kept.read_text() == "not a socket"
