"""Faults, clients that leave, full queues and deadlines."""

import asyncio
import json
import os
import shutil
import signal

import anyio
import psutil

from tests.support.processes import eventually
from tests.support.server import chat_body, events_in, scrape
from tests.support.tiny import Tiny

CHAT = "/v1/chat/completions"
ENDLESS = {"prompt": "a", "max_tokens": 30_000}
ENDLESS_REQUESTS = [
    ("/generate", ENDLESS),
    ("/stream/generate", ENDLESS),
    (CHAT, chat_body(max_tokens=None)),
    (CHAT, chat_body(max_tokens=None, stream=True)),
]


def running(supervisor):
    return [session for session in supervisor.status().sessions if session.state == "running"]


async def begin(supervisor, client, route, body):
    """Gives the request's task and its actor, once that has made some tokens."""
    before = {session.pid: session for session in supervisor.status().sessions}

    def started():
        fresh = [one for one in running(supervisor) if one.pid not in before or before[one.pid].state != "running"]
        return [one for one in fresh if one.generated_tokens > getattr(before.get(one.pid), "generated_tokens", 0) + 5]

    request = asyncio.ensure_future(client.post(route, json=body))
    await eventually(started)
    return request, started()[0].pid


def error_of(response):
    streamed = response.headers["content-type"].startswith("text/event-stream")
    return (events_in(response.text)[-1][1] if streamed else response.json())["error"]


async def test_a_fault_fails_only_its_own_request(served, slow):
    async with served(slow) as (supervisor, client):
        calm = {"prompt": "b", "max_tokens": 300}
        bystander, _ = await begin(supervisor, client, "/generate", calm)
        for route, body in ENDLESS_REQUESTS:
            request, pid = await begin(supervisor, client, route, body)
            os.kill(pid, signal.SIGKILL)
            response = await request
            assert "failed (killed)" in str(error_of(response)) and "[DONE]" not in response.text
            if response.status_code != 200:
                assert (response.status_code, response.headers["x-should-retry"]) == (500, "false")
            elif route != CHAT:
                assert events_in(response.text)[-1][0] == "error"
        assert (await bystander).json() == (await client.post("/generate", json=calm)).json()
        metrics = await scrape(client)
        assert (metrics["prism_faults_total killed"], metrics["prism_requests_failed_total"]) == (4, 4)


async def test_a_client_that_leaves_stops_the_work_running_or_queued(served, slow):
    async with served(slow, max_sessions=2, max_queue=1) as (supervisor, client):
        for route, body in ENDLESS_REQUESTS:
            request, _ = await begin(supervisor, client, route, body)
            request.cancel()
            await eventually(lambda: {session.state for session in supervisor.status().sessions} == {"idle"}, 2)
        batch = {"prompts": ["a"] * 9, "max_tokens": 30_000}  # more than the sessions and the queue together
        batch = asyncio.ensure_future(client.post("/batch/generate", json=batch))
        await eventually(lambda: len(running(supervisor)) == 2)
        for route, body in ENDLESS_REQUESTS:
            queued = asyncio.ensure_future(client.post(route, json=body))
            await eventually(lambda: supervisor.status().queued == 1)
            refused = await client.post(route, json=body)
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            queued.cancel()
            await eventually(lambda: supervisor.status().queued == 0, 2)
        batch.cancel()
        await eventually(lambda: not running(supervisor), 2)
        metrics = await scrape(client)
        assert (metrics["prism_responses_total /generate 499"], metrics["prism_requests_in_flight"]) == (2, 0)


async def test_every_request_has_a_deadline(served, slow):
    async with served(slow, {"timeout": 0.5}, max_sessions=4) as (supervisor, client):
        responses = await asyncio.gather(*(client.post(route, json=body) for route, body in ENDLESS_REQUESTS * 2))
        assert all("limit of 0.5 s" in str(error_of(response)) for response in responses)
        assert [response.status_code for response in responses[::2]] == [504] * 4
        await eventually(lambda: {session.state for session in supervisor.status().sessions} == {"idle"}, 2)
        async with await anyio.connect_tcp("127.0.0.1", client.base_url.port) as unfinished:
            head = "POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 9"
            await unfinished.send(head.encode() + b"\r\n\r\n{")
            assert (await unfinished.receive()).startswith(b"HTTP/1.1 504")


async def test_a_crowd_gets_answers_or_503s(served, tiny):
    async with served(tiny, max_sessions=4, max_queue=16) as (supervisor, client):
        responses = await asyncio.gather(*(client.post(CHAT, json=chat_body(max_tokens=30)) for _ in range(200)))
        assert {response.status_code for response in responses} == {200, 503}
        answers = {one.json()["choices"][0]["message"]["content"] for one in responses if one.is_success}
        assert answers == {(await supervisor.chat("Hi", temperature=0, max_tokens=30)).content}


async def test_degraded_while_no_actor_can_be_started(served, tiny, tmp_path):
    async def becomes(status):
        with anyio.fail_after(20):
            while (health := await client.get("/health")).json()["status"] != status:
                await anyio.sleep(0.02)
        return health

    async with served(path := shutil.copy(tiny, tmp_path / "m.gguf")) as (supervisor, client):
        path.unlink()
        psutil.Process(supervisor.status().loader_pid).kill()
        health = await becomes("degraded")
        assert (health.status_code, health.json()["model_loaded"]) == (503, False)
        refused = await client.post("/generate", json={"prompt": "a"})
        assert refused.status_code == 503 and str(tmp_path) not in refused.text + (await client.get("/status")).text
        shutil.copy(tiny, path)
        await becomes("ok")
        assert (await client.post("/generate", json={"prompt": "a"})).status_code == 200


async def test_a_broken_model_tells_nothing_of_the_server(served, tmp_path):
    model = Tiny(template="{{ messages[0].secret.attribute }}")
    model.tensors["output_norm.weight"][0] = float("inf")
    async with served(model.write(tmp_path / "m.gguf")) as (_, client):
        responses = [await client.post(CHAT, json=chat_body()), await client.post("/generate", json={"prompt": "a"})]
        assert [response.status_code for response in responses] == [500, 500]
        said = json.dumps([response.json() for response in responses])
        assert "server_error" in said and "non_finite" in said and "/" not in said and "secret" not in said
        assert (await client.get("/status")).json()["faults"]["non_finite"] == 1
