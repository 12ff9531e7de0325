"""Follows docs/tutorial.md: its files are built from the page's code blocks, and its requests are sent as written."""

import asyncio
import json
import os
import re
import runpy
import shlex
import signal
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import httpx
import psutil
import uvicorn

from tests.support.checkpoints import SMOLLM
from tests.support.processes import eventually
from tests.support.server import PRISM

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
BLOCKS = re.findall(r"(?s)```python\n(.*?)```", PAGE)


def source(file, model):
    """The blocks whose first line names this file, joined, with the model's path in place of its name on the hub."""
    return "\n".join(block for block in BLOCKS if block.startswith(f"# {file}\n")).replace(SMOLLM, str(model))


def curl_requests():
    """The path and the JSON body, if it has one, of each curl command on the page."""
    requests = []
    for command in re.findall(r"(?m)^\$ curl (?:-N )?localhost:8000(.*)$", PAGE):
        path, *arguments = shlex.split(command)
        requests.append((path, json.loads(arguments[-1]) if arguments else None))
    return requests


@asynccontextmanager
async def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, log_level="error"))
    task = asyncio.ensure_future(server.serve())
    try:
        await eventually(lambda: server.started or task.done(), 120)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        await task


def test_every_block_belongs_to_a_file_that_is_tested():
    assert {block.splitlines()[0] for block in BLOCKS} == {"# hello.py", "# support.py"}


def test_the_first_script(smollm, tmp_path, capsys):
    script = tmp_path / "hello.py"
    script.write_text(source("hello.py", smollm))
    runpy.run_path(str(script))
    output = capsys.readouterr().out
    assert "Paris" in output.splitlines()[0]
    assert "Rome" in output
    cached, whole = re.search(r"(\d+) of (\d+) prompt tokens", output).groups()
    assert int(whole) / 2 < int(cached) < int(whole)


async def test_the_service(smollm, tmp_path):
    service = {"__name__": __name__}
    exec(source("support.py", smollm), service)
    sessions = service["sessions"]
    requests = curl_requests()

    async with (
        serving(service["app"]) as address,
        httpx.AsyncClient(base_url=address, trust_env=False, timeout=60) as client,
    ):

        async def next_curl():
            path, body = requests.pop(0)
            response = await client.request("POST" if body else "GET", path, json=body)
            assert response.status_code == 200, response.text
            return response

        # Each user has a history and an actor.
        ann_answer = (await next_curl()).json()["answer"]
        bob_answer = (await next_curl()).json()["answer"]
        ann = (await next_curl()).json()
        bob_pid = sessions["bob"].pid
        assert sessions["ann"].history[-1]["content"] == ann_answer != bob_answer
        assert ann["messages"] == 3
        assert ann["pid"] != bob_pid

        # A killed actor is replaced, and the conversation goes on.
        os.kill(ann["pid"], signal.SIGKILL)
        await eventually(lambda: sessions["ann"].fault, 10)
        assert "the actor" in (await next_curl()).json()["fault"]
        assert re.search(r"\bred\b", (await next_curl()).json()["answer"])
        assert len(sessions["ann"].history) == 5
        assert (sessions["bob"].pid, sessions["bob"].fault) == (bob_pid, None)

        # A missed deadline rolls the turn back, and is reported by both routes.
        timeout = service["TIMEOUT"]
        service["TIMEOUT"] = 0.005
        question = {"text": "Tell me about gears. " * 20}
        assert (await client.post("/users/ann/ask", json=question)).status_code == 504
        late = await client.post("/users/ann/stream", json=question)
        assert late.status_code == 504 or late.json() == {"error": "DeadlineExceeded"}
        assert (len(sessions["ann"].history), sessions["ann"].fault) == (5, None)
        service["TIMEOUT"] = timeout

        pieces = [json.loads(line)["text"] for line in (await next_curl()).text.splitlines()]
        assert len(pieces) > 1
        assert "".join(pieces) == sessions["bob"].history[-1]["content"]

        assert (await next_curl()).json() == {"part": "chain", "order_number": 1042}

        order = (await next_curl()).json()
        assert order["looked_up"] == "Order 1042 was shipped on Monday."
        assert "Monday" in order["answer"]

        assert (await next_curl()).json()["choices"][0]["message"]["content"]
        assert requests == []

        # A session takes one call at a time, and a client that disconnects leaves no turn behind.
        history = sessions["bob"].history
        async with client.stream("POST", "/users/bob/stream", json={"text": "Tell me a story. " * 200}):
            assert (await client.post("/users/bob/ask", json={"text": "Hi"})).status_code == 409
        await eventually(lambda: all(each.state == "idle" for each in service["supervisor"].status().sessions), 10)
        assert sessions["bob"].history == history

        await client.delete("/users/bob")
        assert list(sessions) == ["ann"]
        await eventually(lambda: not psutil.pid_exists(bob_pid), 10)

        await load_test(address, tmp_path)


async def load_test(address, folder):
    """Run the page's load test of the service, with less work and an objective that a busy machine meets."""
    command = re.search(r"(?m)^prism load http.*$", PAGE)[0].replace("http://localhost:8000", address)
    command = command.replace("--duration 10", "--duration 0.5").replace("p99=2s", "p99=60s")
    less_work = ["--prompt-tokens", "4", "--output-tokens", "4"]
    await anyio.run_process([PRISM, *shlex.split(command)[1:], *less_work], cwd=folder)
    report = json.loads((folder / "report/report.json").read_text())
    assert report["objective_met"]
    assert len(report["levels"]) == 2
    assert (folder / "report/report.html").exists()
