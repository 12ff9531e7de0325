"""The OpenAPI document, made from the same structs that check requests and carry replies."""

from http import HTTPStatus
from types import NoneType, UnionType
from typing import Any, get_args, get_type_hints

import msgspec

from prism.serve.refusals import NativeError, OpenAIError
from prism.serve.route import Route
from prism.serve.service import VERSION

_EXAMPLES = {
    "/generate": {"prompt": "One, two,", "max_tokens": 8},
    "/v1/completions": {"model": "default", "prompt": "One, two,", "max_tokens": 8},
    "/v1/chat/completions": {"model": "default", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8},
}


def _statuses(route: Route) -> list[int]:
    if route.needs == "nothing":
        return [403, 503]
    with_body = [400, 408, 413, 415, 500, 504] + [422] * (not route.path.startswith("/v1/"))
    return sorted([401, 403] + [404, 503] * (route.needs == "model") + with_body * (route.body is not None))


def describe(routes: list[Route]) -> dict[str, Any]:
    slots: list[tuple[dict[str, Any], Any]] = []  # filled in at the end, so that all schemas share their components

    def json_of(kind: Any) -> dict[str, Any]:
        slot: dict[str, Any] = {}
        slots.append((slot, kind))
        return {"application/json": {"schema": slot}}

    def operation(route: Route) -> dict[str, Any]:
        reply = get_type_hints(route.handler)["return"]
        reply = get_args(reply)[0] if isinstance(reply, UnionType) else reply
        content = {} if reply is NoneType else json_of(reply)
        responses = {
            "200": {"description": "OK", "content": content | ({route.also_gives: {}} if route.also_gives else {})}
        }
        for status in _statuses(route):
            error = OpenAIError if route.path.startswith("/v1/") else NativeError
            kind = reply if (route.needs, status) == ("nothing", 503) else error
            responses[str(status)] = {"description": HTTPStatus(status).phrase, "content": json_of(kind)}
        described: dict[str, Any] = {"summary": route.handler.__doc__, "responses": responses}
        if route.body:
            described["requestBody"] = {"required": True, "content": (content := json_of(route.body))}
            if route.path in _EXAMPLES:
                content["application/json"]["example"] = _EXAMPLES[route.path]
        if "{id}" in route.path:
            described["parameters"] = [{"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}]
        if route.needs != "nothing":
            described["security"] = [{"key": []}]
        return described

    paths = {route.path: {route.method.lower(): operation(route)} for route in routes}
    schemas, components = msgspec.json.schema_components(
        [kind for _, kind in slots], ref_template="#/components/schemas/{name}"
    )
    for (slot, _), schema in zip(slots, schemas, strict=True):
        slot.update(schema)
    key = {"type": "http", "scheme": "bearer", "description": "Needed only if the server was given keys."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Prism", "version": VERSION},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": key}},
    }
