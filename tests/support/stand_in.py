"""An OpenAI-compatible server on loopback whose delays are known: python -m tests.support.stand_in '{"gap": 0.01}'"""

import asyncio
import json
import subprocess
import sys
import time
import zlib
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web


@dataclass
class StandIn:
    first: float = 0.05  # seconds to the first token
    gap: float = 0.01
    seats: int = 10_000  # more requests wait
    words_in_piece: int = 1
    key: str | None = None
    name: str = "stand-in"
    # Ways to misbehave. The first request is the tester's greeting, and is spared.
    stall: tuple | None = None  # the request's number, the token, and for how long everything stops
    refuse_every: int = 0
    raw: bytes | None = None  # the whole of each stream
    fragile: str | None = None  # a dropped request makes the running ones "wrong", or "break"
    hangs_up: bool = False  # soon after each reply, though it says that it keeps the connection
    batched: bool = False  # a reply depends on how many are running
    bodies: list = field(default_factory=list)
    times: list = field(default_factory=list)
    running: int = 0
    dropped: int = 0
    _thawed: float = 0.0

    async def models(self, request):
        return web.json_response({"object": "list", "data": [{"id": self.name, "object": "model"}]})

    async def chat(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": {"message": "bad key"}}, status=401)
        body, number = await request.json(), len(self.bodies)
        self.bodies.append(body)
        self.times.append(time.perf_counter())
        if number and self.refuse_every and number % self.refuse_every == 0:
            return web.json_response({"error": {"message": "<script>alert(1)</script>\x1b[2J"}}, status=429)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        if number and self.raw is not None:
            await response.write(self.raw)
            return response
        async with self._seats:
            self.running += 1
            try:
                await self._answer(response, body, number)
            except (asyncio.CancelledError, ConnectionError):
                self.dropped += 1
            finally:
                self.running -= 1
        if self.hangs_up:
            await response.write_eof()
            await asyncio.sleep(0.01)
            request.transport.close()
        return response

    async def _answer(self, response, body, number):
        async def send(**chunk):
            chunk = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": self.name, **chunk}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        count = body.get("max_completion_tokens") or body["max_tokens"]
        state = zlib.crc32(repr((body["messages"], body.get("seed"))).encode())
        due, dropped = time.perf_counter() + self.first, self.dropped
        await send(choices=[{"index": 0, "delta": {"role": "assistant", "content": ""}}])
        for index in range(0, count, self.words_in_piece):
            if self.stall and self.stall[:2] == (number, index):
                self._thawed = due + self.stall[2]
            while (wait := (due := max(due, self._thawed)) - time.perf_counter()) > 0:
                await asyncio.sleep(wait)
            due += self.gap
            if self.fragile == "break" and self.dropped > dropped:
                return await send(error={"message": "the batch was lost"})
            noise = self.running * self.batched + (self.fragile == "wrong" and self.dropped > dropped)
            text = f" w{(state + index + noise) % 1000}" * min(self.words_in_piece, count - index)
            await send(choices=[{"index": 0, "delta": {"content": text}}])
        prompt = sum(len(str(message["content"]).split()) for message in body["messages"])
        await send(choices=[{"index": 0, "delta": {}, "finish_reason": "length"}])
        await send(
            choices=[], usage={"prompt_tokens": prompt, "completion_tokens": count, "total_tokens": prompt + count}
        )
        return await response.write(b"data: [DONE]\n\n")


@asynccontextmanager
async def standing_in(**options):
    server, app = StandIn(**options), web.Application()
    server._seats = asyncio.Semaphore(server.seats)
    app.add_routes([web.get("/v1/models", server.models), web.post("/v1/chat/completions", server.chat)])
    app.add_routes([web.get("/health", server.models)])
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield server
    finally:
        await runner.cleanup()


@contextmanager
def stand_in_process(**options):
    """Gives its URL."""
    command = [sys.executable, "-m", __name__, json.dumps(options)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


async def _serve(options):
    async with standing_in(**options) as server:
        print(server.url, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_serve(json.loads(sys.argv[1])))
