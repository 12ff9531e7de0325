"""The fetcher: a short-lived process that downloads and converts a model."""

from prism.actors.child.startup import HostConnection
from prism.actors.protocol import Failed, Fetch, Fetched
from prism.errors import PrismError
from prism.weights.locate import locate, naming


def main() -> None:
    """Serve one `Fetch` request, and report its progress and its outcome to the host."""
    host = HostConnection()
    request, _ = host.receive()
    assert isinstance(request, Fetch)
    try:
        with naming(request.model):
            path = locate(request.model, request.cache_dir, host.send, request.quant, runnable=request.runnable)
        host.send(Fetched(str(path)))
    except PrismError as error:
        host.send(Failed.of(error))


if __name__ == "__main__":
    main()
