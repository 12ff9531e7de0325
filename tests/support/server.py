"""Real servers: `prism serve` in a process of its own, and an application on uvicorn in the test's loop."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import eventually, wait_until

PRISM = str(Path(sys.executable).with_name("prism"))


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str = ""

    @property
    def pid(self):
        return self.process.pid

    def events(self, name=None):
        lines = [json.loads(line) for line in self.log.read_text().split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if name in (None, line["event"])]

    def wait_for(self, name, seconds=120):
        wait_until(lambda: self.events(name) or self.process.poll() is not None, seconds)
        assert self.events(name), self.log.read_text()
        return self.events(name)[0]

    def family(self):
        return psutil.Process(self.pid).children(recursive=True)


@contextmanager
def serving(model, *options, until="ready", open_files=None, **environment):
    command = [PRISM, "serve", str(model), "--log-json", *map(str, options)]
    if open_files:
        command = ["sh", "-c", f'ulimit -n {open_files} && exec "$@"', "sh", *command]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log, env=os.environ | {"PRISM_PORT": "0"} | environment) as process,
    ):
        try:
            server = Server(process, Path(log.name))
            server.url = server.wait_for(until)["url"]
            yield server
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


@asynccontextmanager
async def hosting(app):
    """Gives a client of it."""
    server = uvicorn.Server(uvicorn.Config(app, port=0, http="h11", ws="none", log_config=None))
    running = asyncio.ensure_future(server.serve())
    try:
        await eventually(lambda: server.started, 60)
        url = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
        async with client_of(url) as client:
            yield client
    finally:
        server.should_exit = True
        await running


def client_of(url, **options):
    limits = httpx.Limits(max_connections=None)
    return httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=60, limits=limits, **options)


def events_in(text):
    """Each server-sent event's name and data."""
    blocks = [dict(line.split(": ", 1) for line in block.splitlines()) for block in text.split("\n\n") if block]
    return [(one.get("event"), one["data"] if one["data"] == "[DONE]" else json.loads(one["data"])) for one in blocks]


async def scrape(client):
    """Metrics by name, with the values of any labels after it: `prism_faults_total killed`."""
    families = text_string_to_metric_families((await client.get("/metrics")).text)
    return {" ".join([one.name, *one.labels.values()]): one.value for family in families for one in family.samples}


def chat_body(text="Hi", **fields):
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    return {"model": "default", "messages": messages, "temperature": 0, "max_tokens": 4} | fields
