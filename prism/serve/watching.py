"""Health, metrics and the live view."""

import msgspec
from prometheus_client.exposition import choose_encoder

from prism.serve.call import Call
from prism.serve.overview import Health, Overview, SessionRow
from prism.serve.refusals import RETRY_SOON, Refusal
from prism.serve.service import VERSION, Service
from prism.status import SessionStatus


def _health(service: Service) -> Health:
    uptime = service.metrics.uptime
    if (status := service.status()) is None:
        return Health("loading", VERSION, "cpu", False, uptime)
    able, on_gpu = status.problem is None, service.backend.info.device == "cuda"
    return Health("ok" if able else "degraded", VERSION, "gpu" if on_gpu else "cpu", able, uptime)


async def live(call: Call) -> Health:
    """200 as long as the server answers."""
    return _health(call.service)


async def ready(call: Call) -> Health | None:
    """200 when requests can be served, and otherwise 503 with the same body."""
    if (health := _health(call.service)).status == "ok":
        return health
    await call.respond(health, 503, RETRY_SOON)
    return None


def _check_may_watch(call: Call) -> None:
    """Even totals tell a caller how long the others' prompts and replies are."""
    if call.service.settings.admin_key and not call.is_admin:
        raise Refusal(403, "this route needs the server's admin key")


def _row(session: SessionStatus) -> SessionRow:
    row = msgspec.convert(session, SessionRow, from_attributes=True)
    return msgspec.structs.replace(row, fault=session.fault_kind)


async def metrics(call: Call) -> None:
    """Metrics for Prometheus."""
    _check_may_watch(call)
    await call.service.refresh()
    encode, content_type = choose_encoder("text/plain")
    await call.respond(encode(call.service.metrics.registry), headers={"content-type": content_type})


async def overview(call: Call) -> Overview:
    """The caller's sessions and the server's totals, as `prism top` shows them."""
    _check_may_watch(call)
    await call.service.refresh()
    info, status, counts = call.backend.info, call.backend.status(), call.service.metrics
    return Overview(
        health=_health(call.service),
        model=call.service.model_name,
        threads=info.threads,
        context=info.context,
        max_sessions=info.max_sessions,
        memory=info.memory,
        memory_used=status.memory_used,
        busy=sum(session.state != "idle" for session in status.sessions),
        queued=status.queued,
        requests=counts.successful + counts.failed,
        failed=counts.failed,
        generated_tokens=counts.generated_tokens,
        faults=counts.faults,
        sessions=[_row(session) for session in status.sessions if call.is_admin or call.owns(session.cache_salt)],
    )
