"""What `prism serve --ray` stands on: a cluster, and an application of replicas that lasts as long as the server."""

import asyncio
import logging
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

import anyio
import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from prism.actors.log import log
from prism.errors import ModelError, PrismError, RejectedInput
from prism.kernels.cpu.machine import usable_cores
from prism.serve.ray.application import bind_replicas
from prism.serve.ray.replicas import Replicas

T = TypeVar("T")

_OBJECT_STORE_BYTES = 256 << 20  # only requests pass through it


def _join(address: str, stack: ExitStack) -> None:
    for logger in map(logging.getLogger, ("ray", "ray.serve")):
        logger.handlers, logger.propagate = [], True
    logging.getLogger("ray._private.worker").setLevel(logging.ERROR)  # it warns that it could not take over SIGTERM
    private: dict[str, Any] = {}
    if address == "local":
        stack.callback(shutil.rmtree, folder := tempfile.mkdtemp(prefix="prism-"), ignore_errors=True)
        private = {"num_cpus": usable_cores(), "object_store_memory": _OBJECT_STORE_BYTES, "_temp_dir": folder}
        private["include_dashboard"] = False
    nowhere = stack.enter_context(Path(os.devnull).open("w"))  # noqa: SIM115
    stack.enter_context(redirect_stdout(nowhere))  # what Ray prints is in its own logs too
    stack.callback(ray.shutdown)
    try:
        ray.init(address, configure_logging=False, log_to_driver=False, **private)
    except Exception as error:  # of many kinds, none of them documented
        raise PrismError(f"cannot use the Ray cluster {address!r}: {str(error).splitlines()[0]}") from None


def _threads(count: int, asked: int | None, *, can_grow: bool) -> int:
    """By default, the most cores with which all the replicas fit on the nodes."""
    nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    sizes = [asked] if asked else range(max(nodes), 0, -1)
    if fitting := next((size for size in sizes if sum(cores // size for cores in nodes) >= count), None):
        return fitting
    if not can_grow:
        raise RejectedInput(f"{count} replicas need {count * (asked or 1)} cores, but there are {sum(nodes)}")
    log().warning("waiting_for_cores", replicas=count, threads=asked or 1, cores=sum(nodes))
    return asked or 1


def _remove(name: str) -> None:
    serve.delete(name)
    if not (status := serve.status()).applications and not status.proxies:
        serve.shutdown()  # or whoever deploys next would find its HTTP proxies turned off


def _deploy(name: str, application: serve.Application, stack: ExitStack) -> DeploymentHandle:
    serve.start(proxy_location="Disabled")  # if Serve is running already, this changes nothing
    stack.callback(_remove, name)
    (handle,) = serve.run_many([serve.RunTarget(application, name, None)], wait_for_applications_running=False)
    return handle


def _is_running(name: str) -> bool:
    application = serve.status().applications[name]
    if application.status == "DEPLOY_FAILED":
        told = "\n".join([application.message, *(one.message for one in application.deployments.values())])
        kind, cause = (re.findall(r"prism\.errors\.(\w+): (.*)", told) or [("", told.strip().splitlines()[-1])])[-1]
        raise (RejectedInput if kind == "RejectedInput" else ModelError)(f"no replica could start: {cause}")
    return bool(application.status == "RUNNING")


@asynccontextmanager
async def deployed(
    replicas: Replicas, address: str, name: str, model: str, count: int, options: dict[str, Any]
) -> AsyncIterator[None]:
    # Ray's calls block, and the processes that it starts die with the thread that started them.
    with ThreadPoolExecutor(1) as thread:

        async def call(function: Callable[[], T]) -> T:
            return await asyncio.get_running_loop().run_in_executor(thread, function)

        stack = ExitStack()
        try:
            await call(lambda: _join(address, stack))
            threads = await call(lambda: _threads(count, options["threads"], can_grow=address != "local"))
            application = bind_replicas(model, count, options | {"threads": threads})
            handle = await call(lambda: _deploy(name, application, stack))
            while not await call(lambda: _is_running(name)):
                await anyio.sleep(0.2)
            await replicas.attach(handle)
            watcher = asyncio.create_task(replicas.watch())
            try:
                yield
            finally:
                watcher.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await call(stack.close)
