"""`prism serve`"""

import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import anyio
from cyclopts import Parameter, validators

from prism.actors.supervisor import Supervisor
from prism.cli.flags import Text, option_flags
from prism.cli.terminal import progress_bars
from prism.errors import RejectedInput
from prism.options.documentation import descriptions
from prism.options.supervisor import SupervisorOptions, supervisor_config
from prism.serve.app import App
from prism.serve.backend import Backend
from prism.serve.connections import connection_limit
from prism.serve.guard import is_loopback
from prism.serve.keys import gather_keys
from prism.serve.listening import listen_on_port, listen_on_unix_socket
from prism.serve.logs import LogLevel, log_to_stderr
from prism.serve.options import HttpOptions, KeyOptions, ServerOptions, server_config
from prism.serve.ray.launch import replicas_on_ray
from prism.serve.server import HttpServer

_HELP = descriptions(KeyOptions, HttpOptions)
_REPEAT = "Repeat the flag for each."
# These flags differ in name or form from their options, and `max_requests` follows from --max-connections.
_NOT_PLAIN_FLAGS = ("served_model_name", "allowed_hosts", "cors_origins", "special", "max_requests")


@option_flags(
    "http_options", HttpOptions, group="Parameters", without=_NOT_PLAIN_FLAGS, shown_defaults={"max_body": "4MiB"}
)
@option_flags("load_options", SupervisorOptions, group="Model")
def serve(
    model: str,
    *,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
    uds: Path | None = None,
    served_model_name: Annotated[Text, Parameter(help=_HELP["served_model_name"])] = None,
    api_key: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    api_key_file: Path | None = None,
    admin_key: Annotated[str | None, Parameter(help=_HELP["admin_key"], allow_leading_hyphen=True)] = None,
    allowed_host: Annotated[list[str] | None, Parameter(help=f"{_HELP['allowed_hosts']} {_REPEAT}")] = None,
    cors_origin: Annotated[list[str] | None, Parameter(help=f"{_HELP['cors_origins']} {_REPEAT}")] = None,
    special: Annotated[bool, Parameter(help=_HELP["special"], negative="--no-special")] = True,
    http_options: HttpOptions,
    max_connections: Annotated[int | None, Parameter(validator=validators.Number(gte=2, lte=2**20))] = None,
    drain_timeout: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 30,
    log_json: bool = False,
    log_level: LogLevel = "info",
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
    api_key
        The key that clients must send. Other users can see a command line, so prefer the variable or a file.
    api_key_file
        A file with a key on each line. No cached prefix is shared between keys.
    max_connections
        Connections to hold open. By default 1,024 or twice the sessions and queue, as far as `ulimit -n` allows.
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
    load_config = supervisor_config(load_options)
    load_options = load_options | {"chat_template": load_config.chat_template}  # a pipe can be read only once
    options = ServerOptions(
        **http_options,
        api_keys=gather_keys(api_key, api_key_file),
        admin_key=None if admin_key is None else admin_key.strip(),
    )
    options["served_model_name"] = served_model_name
    options["allowed_hosts"] = allowed_host
    options["cors_origins"] = cors_origin
    options["special"] = special
    config = server_config(options)
    replica_count = replicas or 1

    with ExitStack() as stack:
        if uds:
            listener = stack.enter_context(listen_on_unix_socket(uds))
        else:
            may_be_public = bool(config.api_keys) or config.no_auth
            listener = stack.enter_context(listen_on_port(host, port, may_be_public=may_be_public))
            if not is_loopback(listener.getsockname()[0]):
                options["allowed_hosts"] = ["*"]
        log_to_stderr(log_level, json=log_json)
        requests = replica_count * (load_config.max_sessions + load_config.max_queue)
        connections = connection_limit(max_connections, sessions=load_config.max_sessions, requests=requests)
        options["max_requests"] = max(1, connections * 7 // 8)  # the other connections are left for health checks

        bars = stack.enter_context(ExitStack())
        progress = None if log_json else bars.enter_context(progress_bars())
        backend: Backend
        if ray:
            backend, lifetime = replicas_on_ray(ray, str(listener.getsockname()), model, replica_count, **load_options)
        else:
            backend = lifetime = Supervisor(model, progress=progress, **load_options)
        server = HttpServer(
            App(backend, **options),
            listener,
            max_connections=connections,
            client_timeout=config.client_timeout,
            drain_timeout=drain_timeout,
        )
        # uvloop, because the time that the loop spends on each token is taken from a core that computes the next.
        stopped_by = anyio.run(server.run, lifetime, bars.close, backend_options={"use_uvloop": True})
    return 128 + signal.SIGINT if stopped_by == signal.SIGINT else 0
