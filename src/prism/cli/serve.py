"""`prism serve`"""

import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import anyio
from cyclopts import Parameter, validators

from prism.actors.supervisor import Supervisor
from prism.cli.running import Resources
from prism.cli.terminal import loading
from prism.errors import RejectedInput
from prism.serve.app import App
from prism.serve.backend import Backend
from prism.serve.guard import is_loopback
from prism.serve.listening import on_port, on_unix_socket
from prism.serve.logs import Level, log_to_stderr
from prism.serve.ray.launch import on_ray
from prism.serve.server import run
from prism.serve.settings import gather_keys


def serve(
    model: str,
    *,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
    uds: Path | None = None,
    served_model_name: str | None = None,
    api_key: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    api_key_file: Path | None = None,
    no_auth: bool = False,
    allowed_host: list[str] | None = None,
    cors_origin: list[str] | None = None,
    system: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    max_sessions: int = 64,
    max_queue: int = 256,
    timeout: float = 600,
    max_body: str = "4MiB",
    drain_timeout: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 30,
    log_json: bool = False,
    log_level: Level = "info",
    ray: str | None = None,
    replicas: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    resources: Resources = Resources(),  # noqa: B008  (it is frozen)
) -> int:
    """Serve a model over HTTP, with a native API and an OpenAI-compatible one.

    Parameters
    ----------
    model
        A .gguf file, a checkpoint folder, or `org/name[@REVISION][:QUANT]` on the Hugging Face hub.
    host
        The address to listen on. Any but a loopback address needs an API key, or --no-auth.
    port
        0 takes a free one, which the log gives.
    uds
        Listen on this Unix socket instead.
    served_model_name
        The name that clients use. By default, the hub name, or the file's without .gguf.
    api_key
        The key that clients must send. Other users can see a command line, so prefer the variable or a file.
    api_key_file
        A file with a key on each line. No cached prefix is shared between keys.
    no_auth
        Answer anybody who can reach the address.
    allowed_host
        A Host header to accept on loopback, such as the name of a proxy in front. Repeat it for more.
    cors_origin
        An origin whose web pages may call the server, or *. Repeat it for more.
    system
        The system prompt of every conversation that has none.
    max_sessions
        Requests that run at once.
    max_queue
        Requests that may wait. The rest get 503.
    timeout
        The most seconds for a request, queueing included.
    max_body
        The largest request.
    drain_timeout
        The seconds that running requests get after SIGTERM.
    log_json
        Log a JSON object to a line.
    log_level
        The least severe events to log.
    ray
        Run the model on the Ray cluster at this address, or with `local` on a private one.
    replicas
        Copies of the model on Ray. --threads, --memory, --max-sessions and --max-queue are then for each.
    """
    if replicas and not ray:
        raise RejectedInput("--replicas needs --ray")
    keys = gather_keys(api_key, api_key_file)
    options: dict[str, Any] = vars(resources) | {"system": system, "max_sessions": max_sessions, "max_queue": max_queue}
    with ExitStack() as stack:
        listening = on_unix_socket(uds) if uds else on_port(host, port, may_be_public=bool(keys) or no_auth)
        listener = stack.enter_context(listening)
        log_to_stderr(log_level, json=log_json)
        bars = stack.enter_context(ExitStack())
        progress = None if log_json else bars.enter_context(loading())
        backend: Backend
        if ray:
            backend, life = on_ray(ray, str(listener.getsockname()), model, replicas or 1, options)
        else:
            backend = life = Supervisor(model, progress=progress, **options)
        app = App(
            backend,
            served_model_name=served_model_name,
            api_keys=keys,
            no_auth=no_auth,
            allowed_hosts=allowed_host if uds or is_loopback(listener.getsockname()[0]) else ["*"],
            cors_origins=cors_origin,
            timeout=timeout,
            max_body=max_body,
        )
        # What the loop spends on each token is taken from a core that computes the next.
        stopped_by = anyio.run(
            run, app, life, listener, drain_timeout, bars.close, backend_options={"use_uvloop": True}
        )
    return 128 + signal.SIGINT if stopped_by == signal.SIGINT else 0
