import asyncio
import json
import os
import re
import signal
from pathlib import Path

import httpx
import uvicorn

import prism
from examples.fastapi_service import app
from tests.support.processes import eventually


async def test_the_fastapi_service(slow, monkeypatch):
    monkeypatch.setenv("PRISM_MODEL", str(slow))
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, log_level="error"))
    serving = asyncio.ensure_future(server.serve())
    try:
        await eventually(lambda: server.started, 60)
        address = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
        question = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30_000}
        async with httpx.AsyncClient(base_url=address, trust_env=False) as client:
            async with client.stream("POST", "/stream", json=question) as response:
                assert json.loads(await anext(lines := response.aiter_lines()))["text"]
            await eventually(lambda: app.state.supervisor.status().sessions[0].state == "idle", 2)
            async with client.stream("POST", "/stream", json=question) as response:
                await anext(lines := response.aiter_lines())
                os.kill(app.state.supervisor.status().sessions[0].pid, signal.SIGKILL)
                assert "error" in json.loads([line async for line in lines][-1])
            assert len((await client.post("/chat", json=question | {"max_tokens": 5})).json()["content"]) == 5
            whole = await client.post("/stream", json=question | {"max_tokens": 5})
            assert len("".join(json.loads(line)["text"] for line in whole.text.splitlines())) == 5
            too_long = [{"role": "user", "content": "x" * 40_000}]
            for route in ("/chat", "/stream"):
                for mistake, words in [({"messages": []}, "from 1"), ({"messages": too_long}, "context holds")]:
                    refused = await client.post(route, json=mistake)
                    assert refused.status_code == 400 and words in refused.json()["error"]
                with monkeypatch.context() as patch:
                    patch.setattr("examples.fastapi_service.TIMEOUT", 0)
                    assert (await client.post(route, json=question)).status_code == 504
    finally:
        server.should_exit = True
        await serving


async def test_the_examples_on_agents(smollm):
    names = {"__name__": __name__}
    for block in re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[1] / "docs/agents.md").read_text()):
        exec(block, names)
    async with prism.Supervisor(smollm) as supervisor, supervisor.session() as session:
        assert await names["ask"](session, "What is the weather in Oslo?")
        assert [message["role"] for message in session.history[:4]] == ["user", "assistant", "tool", "assistant"]
        assert session.history[2]["content"] == "It is raining in Oslo."
        person = await names["extract"](supervisor, "Ada Lovelace died at the age of 36.")
        assert person == names["Person"]("Ada Lovelace", 36)
