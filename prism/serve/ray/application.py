"""The Serve application, for `serve deploy` and KubeRay: `prism.serve.ray.application:build`."""

import asyncio
import os
from pathlib import Path
from typing import Unpack

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from prism.errors import RejectedInput
from prism.options.declaring import refuse_unknown
from prism.options.supervisor import SupervisorOptions, supervisor_config
from prism.serve.app import App
from prism.serve.keys import gather_keys
from prism.serve.options import HttpOptions, server_config
from prism.serve.ray.options import BuildOptions, DeploymentOptions, deployment_config, only
from prism.serve.ray.replica import Replica
from prism.serve.ray.replicas import Replicas

_NO_ACCESS_LOG = {"enable_access_log": False}  # the HTTP application logs each request itself
_UNLIMITED = 1_000_000  # it is each supervisor that says when it is full
_DRAIN_SECONDS = 30


def bind_replicas(model: str, count: int, **options: Unpack[SupervisorOptions]) -> serve.Application:
    """Return a deployment of `count` replicas. `threads` and `memory` are what each of them asks Ray for."""
    config = supervisor_config(options)  # so that a mistake shows here, and not in a replica's log
    options["chat_template"] = config.chat_template  # the source, so that the replicas' nodes need no file
    resources = {"num_cpus": config.threads or 1, "num_gpus": 1 if config.device == "cuda" else 0}
    if config.memory:
        resources["memory"] = config.memory
    router = RequestRouterConfig(
        request_router_class="prism.serve.ray.routing:PrefixRouter",
        request_router_kwargs={"max_sessions": config.max_sessions},
    )
    deployment = serve.deployment(
        Replica,
        num_replicas=count,
        ray_actor_options=resources,
        request_router_config=router,
        max_ongoing_requests=_UNLIMITED,
        health_check_period_s=2,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        max_constructor_retry_count=2,
        logging_config=_NO_ACCESS_LOG,
    )
    return deployment.bind(model, options)


class Gateway:
    """The HTTP application as a deployment.

    Keys are read here, on its node, so that they never appear in a configuration that Ray shows.
    """

    async def __init__(self, handle: DeploymentHandle, key_file: str | None, options: HttpOptions) -> None:  # type: ignore[misc]
        keys = gather_keys(os.environ.get("PRISM_API_KEY"), Path(key_file) if key_file else None)
        if not keys and not options.get("no_auth"):
            raise RejectedInput("others can reach Ray's proxy, so give PRISM_API_KEY or api_key_file, or else no_auth")
        if keys:
            options.setdefault("allowed_hosts", ["*"])  # a web page has no key, so DNS rebinding gains it nothing
        replicas = Replicas()
        self._app = App(replicas, api_keys=keys, admin_key=os.environ.get("PRISM_ADMIN_KEY"), **options)

        async def follow_replicas() -> None:
            await replicas.attach(handle)
            await replicas.keep_refreshing()

        self._follow_task = asyncio.create_task(follow_replicas())

    def __serve_build_asgi_app__(self) -> App:
        """Give Ray the application to serve."""
        return self._app


def build(args: BuildOptions) -> serve.Application:
    """Return the gateways and the replicas behind them. Ray calls this with a configuration's `args` as one dict."""
    if args.keys() & {"api_keys", "api_key", "admin_key"}:
        raise RejectedInput(
            "Ray shows an application's arguments, so give keys in PRISM_API_KEY, PRISM_ADMIN_KEY or api_key_file"
        )
    refuse_unknown(args, BuildOptions)
    config = deployment_config(only(DeploymentOptions, args))
    http_options: HttpOptions = only(HttpOptions, args)
    server_config(http_options)  # so that a mistake shows here, and not in a gateway's log
    load_options: SupervisorOptions = only(SupervisorOptions, args)
    if config.chat_template_file:
        if "chat_template" in load_options:
            raise RejectedInput("give chat_template or chat_template_file, not both")
        load_options["chat_template"] = Path(config.chat_template_file)

    resources: dict[str, object] = {"num_cpus": 0}
    if config.gateways == 1:  # on the head node, so that losing any other costs only the requests that ran there
        resources["resources"] = {"node:__internal_head__": 0.001}
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        num_replicas=config.gateways,
        ray_actor_options=resources,
        max_ongoing_requests=_UNLIMITED,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        logging_config=_NO_ACCESS_LOG,
    )
    replicas = bind_replicas(config.model, config.replicas, **load_options)
    return gateway.bind(replicas, config.api_key_file, http_options)
