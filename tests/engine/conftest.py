from contextlib import suppress

import pytest

from tests.support.hub import hub


@pytest.fixture
def slow_hub(slow, monkeypatch, tmp_path):
    """A hub with `org/m`, whose first download stalls half way, so that a test has time to cancel it."""
    with hub({"org/m": {"m-Q8_0.gguf": slow.read_bytes()}}, monkeypatch, tmp_path / "hf") as server:

        class Stalling(server.RequestHandlerClass):
            def do_GET(self):
                first = "/resolve/" in self.path and self.headers["Range"] == "bytes=0-"
                server.breaks_after = 1 << 20 if first else None
                with suppress(ConnectionError):
                    super().do_GET()
                    self.rfile.read(first)  # until the client hangs up

        server.RequestHandlerClass = Stalling
        server.resumed = lambda: any(headers.get("Range", "bytes=0-") != "bytes=0-" for *_, headers in server.requests)
        yield server
