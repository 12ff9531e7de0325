"""Real Ray clusters on this machine.

Even with usage reporting off, Ray asks the clouds' metadata addresses where it is. So it is only ever started inside a
network namespace that has nothing but loopback.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.processes import wait_until

HEAD = "127.0.0.1:6379"


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def isolated(*command):
    """The command with a network and processes of its own, so that nothing that it starts can outlive it."""
    namespaces = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    return [*namespaces, "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh", *map(str, command)]


@contextmanager
def node(cores, *options):
    """Gives the `ray start` process, whose descendants are the node."""
    assert is_isolated()
    command = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
    command += [f"--num-cpus={cores}", "--object-store-memory=200000000", "--memory=6000000000", *options]
    with tempfile.NamedTemporaryFile("r") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            wait_until(lambda: "block forever" in Path(log.name).read_text() or process.poll() is not None, 90)
            assert process.poll() is None, Path(log.name).read_text()
            yield psutil.Process(process.pid)
        finally:
            if process.poll() is None:
                signal_all(psutil.Process(process.pid), signal.SIGKILL)


def signal_all(parent, number):
    for process in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def two_nodes(*, dashboard=False):
    """A head and a worker with a core each. Gives the worker."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_TMPDIR=folder, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="test")
        # A silent node is given up after 16 s, and not after a minute.
        os.environ.update(
            RAY_health_check_period_ms="1000",
            RAY_health_check_timeout_ms="3000",
            RAY_health_check_failure_threshold="4",
        )
        stack.enter_context(node(1, "--head", f"--include-dashboard={dashboard}", "--node-ip-address=127.0.0.1"))
        yield stack.enter_context(node(1, f"--address={HEAD}", "--node-ip-address=127.0.0.1"))
