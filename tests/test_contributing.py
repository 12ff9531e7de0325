"""The contributor's guide is followed on a copy of the package, with the guide's own code and no other edit."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import indent

import httpx
import pytest

import prism
from tests.support.server import PRISM, serving

GUIDE = (Path(__file__).parents[1] / "docs" / "contributing.md").read_text()
PACKAGE = Path(prism.__file__).parent
IN_PYTHON = """
import anyio, prism, sys

async def main():
    async with prism.Supervisor(sys.argv[1]) as supervisor:
        for bonus in (100, -100):
            print((await supervisor.complete("Hi", even_bonus=bonus, max_tokens=20)).token_ids)

anyio.run(main)
"""


def insert(path, code, after):
    text = path.read_text()
    (end,) = [match.end() for match in re.finditer(after, text)]
    path.write_text(text[:end] + code + text[end:])


@pytest.fixture
def extended(tmp_path, monkeypatch):
    declaration, use, handler, routes = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    _, route, *_ = routes.splitlines(keepends=True)
    copy = shutil.copytree(PACKAGE, tmp_path / "prism")
    insert(copy / "options/sampling.py", indent(declaration, 4 * " "), after=r"class SamplingOptions.*\n.*\n")
    insert(copy / "generation/sampler.py", indent(use, 8 * " "), after=r"def _penalise.*\n")
    insert(copy / "serve/native/tokenize.py", handler, after=r"\Z")
    insert(copy / "serve/native/dialect.py", indent(route, 8 * " "), after=r"routes = \(\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def run(*command):
    return subprocess.run([*map(str, command)], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)


def parities(token_ids):
    return {token % 2 for token in token_ids}


def test_every_path_that_it_names_exists():
    paths = re.findall(r"`([\w/]+\.py)`", GUIDE)
    assert paths
    assert [path for path in paths if not (PACKAGE / path).exists() and not (PACKAGE.parent / path).exists()] == []


def test_the_new_option_works_in_python_and_on_the_command_line(extended, tiny):
    result = run(sys.executable, "-c", IN_PYTHON, tiny)
    assert result.returncode == 0, result.stderr
    assert [parities(json.loads(line)) for line in result.stdout.splitlines()] == [{0}, {1}]

    chat = (PRISM, "chat", tiny, "--prompt", "Hi", "--max-tokens", 20, "--temperature", 0)
    assert run(*chat, "--even-bonus", 100).stdout not in ("", run(*chat, "--even-bonus", -100).stdout)
    assert "even_bonus cannot be 101" in run(*chat, "--even-bonus", 101).stderr


def test_the_new_option_and_the_new_route_work_over_http(extended, tiny):
    with serving(tiny) as server, httpx.Client(base_url=server.url, timeout=60) as http:
        reply = http.post("/generate", json={"prompt": "Hi", "max_tokens": 20, "even_bonus": 100}).json()
        assert parities(reply["token_ids"][-reply["num_generated"] :]) == {0}
        refused = http.post("/v1/completions", json={"model": "default", "prompt": "Hi", "even_bonus": 101})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "even_bonus")
        assert http.post("/count", json={"text": "abc"}).json() == {"tokens": 3}
        document = http.get("/openapi.json")
        assert "/count" in document.json()["paths"]
        assert "each token whose id is even" in document.text
