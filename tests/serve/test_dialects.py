"""Which dialect refuses a request, and how the declared options reach the routes."""

import prism
from prism.options.documentation import descriptions
from prism.options.sampling import SamplingOptions
from prism.serve import App
from prism.serve.dialect import Dialect, Route
from prism.serve.exchange import HttpExchange
from prism.serve.refusals import Refusal
from prism.serve.sse import sse
from tests.support.server import chat_body, events_in, hosting


async def fail_within_a_stream(exchange: HttpExchange) -> None:
    await exchange.write(sse("first"))
    raise Refusal(500, "late")


class OtherDialect(Dialect):
    routes = (Route("GET", "/v1/other", fail_within_a_stream, needs="key"),)
    error_type = dict

    def error_body(self, refusal):
        return {"other": refusal.status}

    def error_event(self, refusal):
        return sse(self.error_body(refusal), "failed")


async def test_dialects_under_one_prefix_each_write_their_own_errors(tiny, monkeypatch):
    monkeypatch.setattr("prism.serve.app.DIALECTS", (*prism.serve.app.DIALECTS, OtherDialect()))
    key = {"authorization": "Bearer k"}
    async with hosting(App(prism.Supervisor(tiny), api_keys=["k"])) as client:
        assert (await client.get("/v1/other")).json() == {"other": 401}
        assert (await client.post("/v1/other", headers=key)).json() == {"other": 405}
        stream = await client.get("/v1/other", headers=key)
        assert events_in(stream.text) == [(None, "first"), ("failed", {"other": 500})]
        assert (await client.get("/v1/models")).json()["error"]["code"] == "invalid_api_key"


async def test_unknown_paths_and_wrong_methods_under_v1_get_openai_errors(client):
    for path in ("/v1/nowhere", "/v1/", "/v1/models/", "/v1/completions/"):
        response = await client.post(path)
        assert (response.status_code, response.json()["error"]["code"]) == (404, "not_found")
    assert (await client.get("/v1")).json()["error"] == "not_found"
    for method, path, allowed in [("GET", "/v1/completions", "POST"), ("DELETE", "/v1/models/a/b", "GET, HEAD")]:
        response = await client.request(method, path)
        assert (response.status_code, response.headers["allow"]) == (405, allowed)
        assert response.json()["error"]["type"] == "invalid_request_error"


async def test_the_sampling_fields_are_described_as_they_are_declared(client):
    schemas = (await client.get("/openapi.json")).json()["components"]["schemas"]
    for request in ("ChatRequest", "CompletionRequest", "GenerateRequest", "BatchGenerateRequest"):
        for name, description in descriptions(SamplingOptions).items():
            field = schemas[request]["properties"][name]
            assert description in [one.get("description") for one in field.get("anyOf", [field])]


async def test_a_penalty_means_the_same_in_each_dialect(supervisor, client):
    plain = await supervisor.complete("One,", max_tokens=50, temperature=0)
    expected = await supervisor.complete("One,", max_tokens=50, temperature=0, repeat_penalty=5)
    body = {"model": "default", "prompt": "One,", "max_tokens": 50, "temperature": 0}
    native = await client.post("/generate", json=body | {"repeat_penalty": 5})
    aliased = await client.post("/v1/completions", json=body | {"repetition_penalty": 5})
    assert native.json()["text"] == aliased.json()["choices"][0]["text"] == expected.content != plain.content
    both = await client.post("/v1/chat/completions", json=chat_body(repeat_penalty=2, repetition_penalty=3))
    assert both.json()["error"]["message"] == "repeat_penalty and repetition_penalty disagree"
