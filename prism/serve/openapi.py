"""The OpenAPI document, made from the same structs that check requests and carry replies."""

from functools import cache
from http import HTTPStatus
from types import NoneType, UnionType
from typing import Any, get_args, get_type_hints

import msgspec
from starlette.routing import compile_path

from prism.serve.dialect import Dialect, Route
from prism.serve.service import VERSION

_KEY_SCHEME = {"type": "http", "scheme": "bearer", "description": "Needed only if the server was given keys."}


class _Schemas:
    """Gives out empty schemas, and fills them in together so that they share their components."""

    def __init__(self) -> None:
        self._types: list[Any] = []
        self._schemas: list[dict[str, Any]] = []

    def json_content(self, kind: Any) -> dict[str, Any]:
        schema: dict[str, Any] = {}
        self._types.append(kind)
        self._schemas.append(schema)
        return {"application/json": {"schema": schema}}

    def fill_in(self) -> dict[str, Any]:
        """Returns the components."""
        made, components = msgspec.json.schema_components(self._types, ref_template="#/components/schemas/{name}")
        for schema, content in zip(self._schemas, made, strict=True):
            schema.update(content)
        return components


def _error_statuses(dialect: Dialect, route: Route) -> list[int]:
    if route.needs == "nothing":
        return [403, 503]
    statuses = [401, 403]
    if route.needs == "model":
        statuses += [404, 503]
    if route.body_type:
        statuses += [400, 408, 413, 415, 422, 500, 504]
    return sorted({dialect.error_status(status) for status in statuses})


def _responses(dialect: Dialect, route: Route, schemas: _Schemas) -> dict[str, Any]:
    reply_type = get_type_hints(route.handler)["return"]
    if isinstance(reply_type, UnionType):  # with None, for a reply that the handler writes itself
        reply_type = get_args(reply_type)[0]
    content = {} if reply_type is NoneType else schemas.json_content(reply_type)
    if route.other_content_type:
        content[route.other_content_type] = {}
    responses = {"200": {"description": "OK", "content": content}}
    for status in _error_statuses(dialect, route):
        is_failed_health_check = route.needs == "nothing" and status == 503
        body_type = reply_type if is_failed_health_check else dialect.error_type
        responses[str(status)] = {"description": HTTPStatus(status).phrase, "content": schemas.json_content(body_type)}
    return responses


def _operation(dialect: Dialect, route: Route, schemas: _Schemas) -> dict[str, Any]:
    operation: dict[str, Any] = {"summary": route.handler.__doc__, "responses": _responses(dialect, route, schemas)}
    if route.body_type:
        content = schemas.json_content(route.body_type)
        if route.example:
            content["application/json"]["example"] = route.example
        operation["requestBody"] = {"required": True, "content": content}
    _, _, parameters = compile_path(route.pattern)
    if parameters:
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in parameters
        ]
    if route.needs != "nothing":
        operation["security"] = [{"key": []}]
    return operation


@cache
def openapi_document(dialects: tuple[Dialect, ...]) -> dict[str, Any]:
    """Describe every route of these dialects. The result is shared, so do not change it."""
    schemas = _Schemas()
    paths: dict[str, dict[str, Any]] = {}
    for dialect in dialects:
        for route in dialect.routes:
            operations = paths.setdefault(route.path, {})
            operations[route.method.lower()] = _operation(dialect, route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Prism", "version": VERSION},
        "paths": paths,
        "components": {"schemas": schemas.fill_in(), "securitySchemes": {"key": _KEY_SCHEME}},
    }
