import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOLLM

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_chats_outside_the_checkout(source, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    run(sys.executable, "-m", "venv", "venv")
    if source == "wheel":
        run("venv/bin/pip", "wheel", "--no-deps", ROOT)
    run("venv/bin/pip", "install", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    assert list(tmp_path.glob("venv/lib/*/site-packages/prism/py.typed"))
    question = ["--prompt", "What is the capital of France?", "--temperature", "0", "--cache-dir", "cache"]
    assert "Paris" in run("venv/bin/prism", "chat", SMOLLM, *question)
