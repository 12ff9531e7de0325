"""An owner of a real worker process."""

import json
import os
import subprocess
from contextlib import contextmanager, suppress

import psutil

from tests.support.processes import is_gone, wait_until
from tests.support.server import PRISM

HELLO = [{"role": "user", "content": "Hello"}]


def frame(op, id=0, **fields):
    defaults = {"messages": HELLO, "max_tokens": 8} if op in ("count", "complete") and "text" not in fields else {}
    defaults |= {"timeout_seconds": 60} if op == "complete" else {}
    return json.dumps({"op": op, "id": id} | defaults | fields, ensure_ascii=False).encode()


class Owner:
    def __init__(self, process, output):
        self.process, self.output = process, output
        self.ready = self.read()

    def read(self):
        line = self.output.readline()
        assert line.endswith(b"\n") and len(line) <= 131_072, line[:100] or self.process.stderr.read()
        return json.loads(line)

    def write(self, data):
        with suppress(BrokenPipeError):
            self.process.stdin.write(data)

    def ask(self, data):
        """The terminal record. The deltas before it are left in `deltas`."""
        self.write(data + b"\n")
        return self.finish()

    def finish(self):
        self.deltas = []
        while (record := self.read())["type"] == "delta":
            assert record.keys() == {"type", "id", "text"} and 0 < len(record["text"].encode()) <= 16_384
            self.deltas.append(record["text"])
        return record

    def say(self, **fields):
        assert self.ask(frame("complete", **fields))["type"] == "complete"
        return "".join(self.deltas)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def outcome(self):
        """The exit status, what was left on stdout, and the lines on stderr."""
        return self.process.wait(20), self.output.read(), self.process.stderr.read().decode().splitlines()


@contextmanager
def launched(model, *options, tokens=False):
    command = [PRISM, "worker", *(["tokens"] if tokens else ["--seed", 7]), "--model", model, *options]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(list(map(str, command)), bufsize=0, **pipes) as process:
        children = []
        try:
            with open(process.stdout.fileno(), "rb", closefd=False) as output:
                owner = Owner(process, output)
                children = owner.descendants()
                yield owner
        finally:
            process.kill()
    wait_until(lambda: all(is_gone(child.pid) for child in children))


def clog(owner):
    """Fill the worker's stdout, as a reader that has stalled would let it. Gives the number of bytes."""
    pipe, size = os.open(f"/proc/self/fd/{owner.output.fileno()}", os.O_WRONLY | os.O_NONBLOCK), 0
    with suppress(BlockingIOError):
        while True:
            size += os.write(pipe, bytes(4096))
    os.close(pipe)
    return size
