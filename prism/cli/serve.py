"""`prism serve`"""

import signal
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import anyio
import msgspec
from cyclopts import Parameter, validators

from prism.actors.supervisor import Supervisor
from prism.cli.flags import Text, option_flags
from prism.cli.terminal import progress_bars
from prism.errors import RejectedInput
from prism.options.supervisor import SupervisorOptions, supervisor_config
from prism.serve.app import App
from prism.serve.backend import Backend
from prism.serve.connections import connection_limit
from prism.serve.guard import is_loopback
from prism.serve.listening import on_port, on_unix_socket
from prism.serve.logs import Level, log_to_stderr
from prism.serve.ray.launch import on_ray
from prism.serve.server import run
from prism.serve.settings import gather_keys


@option_flags("load_options", SupervisorOptions, group="Model")
def serve(
    model: str,
    *,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
    uds: Path | None = None,
    served_model_name: Text = None,
    api_key: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    api_key_file: Path | None = None,
    admin_key: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    no_auth: bool = False,
    allowed_host: list[str] | None = None,
    cors_origin: list[str] | None = None,
    special: Annotated[bool, Parameter(negative="--no-special")] = True,
    max_connections: Annotated[int | None, Parameter(validator=validators.Number(gte=2, lte=2**20))] = None,
    timeout: float = 600,
    client_timeout: float = 30,
    max_body: str = "4MiB",
    body_memory: str | None = None,
    drain_timeout: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 30,
    log_json: bool = False,
    log_level: Level = "info",
    ray: str | None = None,
    replicas: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    load_options: SupervisorOptions,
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
    admin_key
        A key that sees every session. With it, no other key can read /status or /metrics.
    no_auth
        Answer anybody who can reach the address.
    allowed_host
        A Host header to accept on loopback, such as the name of a proxy in front. Repeat it for more.
    cors_origin
        An origin whose web pages may call the server, or *. Repeat it for more.
    special
        Whether spellings such as `<|im_end|>` in a raw prompt may be control tokens. Turn it off if prompts hold
        text from people whom you do not trust.
    max_connections
        Connections to hold open. By default 1,024 or twice the sessions and queue, as far as `ulimit -n` allows.
    timeout
        The most seconds for a request, queueing included.
    client_timeout
        The most seconds to wait for a client's headers, for more of its body, or for it to read.
    max_body
        The largest request.
    body_memory
        Memory for the bodies of all requests in hand. By default, 64MiB or four times --max-body.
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
    config = supervisor_config(load_options)
    options = msgspec.structs.asdict(config)
    with ExitStack() as stack:
        listening = on_unix_socket(uds) if uds else on_port(host, port, may_be_public=bool(keys) or no_auth)
        listener = stack.enter_context(listening)
        log_to_stderr(log_level, json=log_json)
        requests = (replicas or 1) * (config.max_sessions + config.max_queue)
        connections = connection_limit(max_connections, sessions=config.max_sessions, requests=requests)
        bars = stack.enter_context(ExitStack())
        progress = None if log_json else bars.enter_context(progress_bars())
        backend: Backend
        if ray:
            backend, life = on_ray(ray, str(listener.getsockname()), model, replicas or 1, options)
        else:
            backend = life = Supervisor(model, progress=progress, **options)
        app = App(
            backend,
            served_model_name=served_model_name,
            api_keys=keys,
            admin_key=admin_key and admin_key.strip(),
            no_auth=no_auth,
            allowed_hosts=allowed_host if uds or is_loopback(listener.getsockname()[0]) else ["*"],
            cors_origins=cors_origin,
            timeout=timeout,
            client_timeout=client_timeout,
            max_body=max_body,
            body_memory=body_memory,
            max_requests=max(1, connections * 7 // 8),  # the other connections are left for health checks
            special=special,
        )
        serving = partial(run, max_connections=connections, client_timeout=client_timeout)
        # What the loop spends on each token is taken from a core that computes the next.
        stopped_by = anyio.run(
            serving, app, life, listener, drain_timeout, bars.close, backend_options={"use_uvloop": True}
        )
    return 128 + signal.SIGINT if stopped_by == signal.SIGINT else 0
