"""The arguments of the Serve application."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

from msgspec import Meta

from prism.errors import RejectedInput
from prism.options.declaring import Option, config_base, configured, declared
from prism.options.supervisor import SupervisorOptions
from prism.options.values import MAX_COUNT
from prism.serve.options import HttpOptions


class DeploymentOptions(TypedDict, total=False):
    """The arguments that say what Ray runs, and how many copies of it."""

    model: Annotated[str | None, Option()]
    """The model's path on every node, or its name on the hub. It is required."""

    replicas: Annotated[int | None, Option(1, Meta(ge=1, le=MAX_COUNT))]
    """The number of copies of the model."""

    gateways: Annotated[int | None, Option(1, Meta(ge=1, le=MAX_COUNT))]
    """The number of copies of the HTTP application."""

    api_key_file: Annotated[str | None, Option()]
    """A file on each gateway's node, with one key on each line."""

    chat_template_file: Annotated[str | None, Option()]
    """A file with a chat template, which is read on the node that builds the application."""


class BuildOptions(DeploymentOptions, HttpOptions, SupervisorOptions, total=False):
    """All the arguments of `prism.serve.ray.application:build`. None always means the default."""


class DeploymentConfig(config_base(DeploymentOptions), frozen=True):  # type: ignore[misc, call-arg]
    """The checked `DeploymentOptions`, each as a field. Get one from `deployment_config`."""


def only(options: type, given: Mapping[str, Any]) -> Any:
    """Return the arguments that belong to this `TypedDict` of options, without those that are None."""
    return {name: value for name, value in given.items() if name in declared(options) and value is not None}


def deployment_config(given: Mapping[str, Any]) -> DeploymentConfig:
    """Check a caller's `DeploymentOptions`. Raises `RejectedInput`."""
    config = configured(given, DeploymentOptions, DeploymentConfig)
    if config.model is None:
        raise RejectedInput("model is required", "model")
    return config
