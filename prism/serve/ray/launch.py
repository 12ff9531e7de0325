"""What must happen before Ray is imported, since it reads its environment then."""

import hashlib
import os
import secrets
import socket
from contextlib import AbstractAsyncContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import Unpack

from prism.errors import RejectedInput
from prism.options.supervisor import SupervisorOptions
from prism.serve.backend import Backend


def replicas_on_ray(
    address: str, listening_at: str, model: str, count: int, **options: Unpack[SupervisorOptions]
) -> tuple[Backend, AbstractAsyncContextManager[object]]:
    """Return the replicas as a backend, and a context manager within which they run."""
    if find_spec("ray") is None:
        raise RejectedInput("--ray needs Ray, which comes with Prism's `ray` extra")
    if "://" in address:
        raise RejectedInput("Ray Client cannot stream; run this on a node of the cluster, with --ray auto or HOST:PORT")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # or SIGTERM would abort the server 3 s into its drain
    if address == "local":
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps a node on loopback
    from prism.serve.ray.cluster import deployed
    from prism.serve.ray.replicas import Replicas

    # A server that was killed leaves its application behind. Its successor has the same name, and so takes it over.
    name = "prism-" + hashlib.sha256(f"{socket.gethostname()} {listening_at}".encode()).hexdigest()[:8]
    if Path(model).exists():  # a replica has another working directory
        model = str(Path(model).absolute())
    replicas = Replicas()
    return replicas, deployed(replicas, address, name, model, count, **options)
