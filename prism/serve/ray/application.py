"""The Serve application, for `serve deploy` and KubeRay: `prism.serve.ray.application:build`."""

import asyncio
import os
from pathlib import Path
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from prism.actors.supervisor import Supervisor
from prism.errors import RejectedInput
from prism.options.template_file import template_source
from prism.options.values import Positive, checked, parse_size
from prism.serve.app import App
from prism.serve.ray.replica import Replica
from prism.serve.ray.replicas import Replicas
from prism.serve.settings import Settings, gather_keys

_QUIET = {"enable_access_log": False}  # the HTTP application logs each request itself
_UNLIMITED = 1_000_000  # it is each supervisor that says when it is full


def bind_replicas(model: str, count: int, options: dict[str, Any], drain_secs: float = 30) -> serve.Application:
    """`options` are a supervisor's. `threads` and `memory` are what each replica asks Ray for."""
    given = {name: value for name, value in options.items() if value is not None}
    if "chat_template" in given:  # a file is read here, so that the replicas' nodes need no copy
        given["chat_template"] = template_source(given["chat_template"])
    try:
        Supervisor(model, **given)  # it starts nothing, but a mistake shows here and not in a replica's log
    except TypeError as error:
        raise RejectedInput(f"unknown option {str(error).split()[-1]}") from None
    asked = {"num_cpus": given.pop("threads", 1), "num_gpus": int(given.get("device") == "cuda")}
    if "memory" in given:
        asked["memory"] = parse_size(given.pop("memory"))
    router = RequestRouterConfig(
        request_router_class="prism.serve.ray.routing:PrefixRouter",
        request_router_kwargs={"max_sessions": given.setdefault("max_sessions", 64)},
    )
    deployment = serve.deployment(
        Replica,
        num_replicas=count,
        ray_actor_options=asked,
        request_router_config=router,
        max_ongoing_requests=_UNLIMITED,
        health_check_period_s=2,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=drain_secs,
        max_constructor_retry_count=2,
        logging_config=_QUIET,
    )
    return deployment.bind(model, given)


class Gateway:
    """Keys are read here, on the node, so that they never appear in a configuration that Ray shows."""

    async def __init__(self, handle: DeploymentHandle, key_file: str | None, settings: dict[str, Any]) -> None:  # type: ignore[misc]
        keys = gather_keys(os.environ.get("PRISM_API_KEY"), Path(key_file) if key_file else None)
        if not keys and not settings.get("no_auth"):
            raise RejectedInput("others can reach Ray's proxy, so give PRISM_API_KEY or api_key_file, or else no_auth")
        replicas = Replicas()
        if keys:
            settings = {"allowed_hosts": ["*"]} | settings
        self._app = App(replicas, **settings, api_keys=keys, admin_key=os.environ.get("PRISM_ADMIN_KEY"))

        async def follow() -> None:
            await replicas.attach(handle)
            await replicas.watch()

        self._follower = asyncio.create_task(follow())

    def __serve_build_asgi_app__(self) -> App:
        return self._app


class _Layout(Settings):
    model: str
    replicas: Positive = 1
    gateways: Positive = 1
    api_key_file: str | None = None
    chat_template_file: str | None = None


def build(args: dict[str, Any]) -> serve.Application:
    """`docs/ray.md` lists the arguments."""
    if args.keys() & {"api_keys", "api_key", "admin_key"}:
        raise RejectedInput(
            "Ray shows an application's arguments, so give keys in PRISM_API_KEY, PRISM_ADMIN_KEY or api_key_file"
        )
    layout = checked({name: args[name] for name in _Layout.__struct_fields__ if name in args}, _Layout)
    settings = {name: args[name] for name in Settings.__struct_fields__ if name in args}
    options = {name: value for name, value in args.items() if name not in _Layout.__struct_fields__}
    if layout.chat_template_file:
        if "chat_template" in options:
            raise RejectedInput("give chat_template or chat_template_file, not both")
        options["chat_template"] = Path(layout.chat_template_file)
    # A lone gateway stays on the head node, so that losing any other costs only the requests that ran there.
    place = {"resources": {"node:__internal_head__": 0.001}} if layout.gateways == 1 else {}
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        num_replicas=layout.gateways,
        ray_actor_options={"num_cpus": 0, **place},
        max_ongoing_requests=_UNLIMITED,
        graceful_shutdown_timeout_s=30,
        logging_config=_QUIET,
    )
    return gateway.bind(bind_replicas(layout.model, layout.replicas, options), layout.api_key_file, settings)
