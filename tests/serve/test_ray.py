"""Runs each test of `on_ray.py` in a network namespace of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import isolated

SCENARIOS = Path(__file__).with_name("on_ray.py")


@pytest.mark.slow
@pytest.mark.parametrize("name", re.findall(r"def (test_\w+)", SCENARIOS.read_text()))
def test_on_ray(name):
    if subprocess.run(isolated("true"), check=False).returncode:
        pytest.skip("this system does not give a user a network namespace")
    command = isolated(sys.executable, "-m", "pytest", "-q", "-n0", "--tb=short", f"{SCENARIOS}::{name}")
    assert subprocess.run(command, check=False).returncode == 0
