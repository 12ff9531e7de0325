"""Downloads from a hub that misbehaves, and what the caches remember of them."""

import hashlib
import shutil
import time
from email.utils import formatdate
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api

from prism import ModelError
from prism.weights import retry
from prism.weights.locate import locate
from tests.support.checkpoints import edit_json, write_smallest
from tests.support.hub import COMMIT, HANG_UP, hub
from tests.support.tiny import Tiny

PARTS = {f"m-Q8_0-0000{number}-of-00002.gguf": bytes([number]) * 5000 for number in (1, 2)}
FIRST, SECOND = PARTS


@pytest.fixture
def pauses(monkeypatch):
    """The waits between tries, which take no time."""
    waits = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(time=time.time, sleep=waits.append))
    return waits


@pytest.fixture
def server(monkeypatch, tmp_path, pauses):
    with hub({"org/m": PARTS}, monkeypatch, tmp_path / "hf") as running:
        # The hub's client has read its environment already.
        endpoint = f"http://127.0.0.1:{running.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        yield running
    huggingface_hub.close_session()


@pytest.fixture
def get(server, tmp_path):
    return lambda name="org/m", **options: locate(name, str(tmp_path / "cache"), lambda _: None, **options)


@pytest.fixture
def checkpoint(tmp_path):
    return write_smallest(tmp_path / "checkpoint")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_note(tmp_path, path):
    """Where 0.2.0 kept the file that `org/m` led to."""
    (tmp_path / "cache/names").mkdir(exist_ok=True)
    (tmp_path / "cache/names" / hashlib.sha256(b"org/m").hexdigest()[:24]).write_text(str(path))


@pytest.mark.parametrize("fault", [HANG_UP, (429, {}), (503, {})])
def test_every_request_may_fail_once(fault, server, get, checkpoint):
    failed = set()

    def once(*request):
        if request in failed:
            return None
        failed.add(request)
        return fault

    server.fault = once
    server.repositories["org/plain"] = contents(checkpoint)
    assert contents(get().parent) == PARTS
    assert get("org/plain").read_bytes() == get(str(checkpoint)).read_bytes()


def test_a_download_goes_on_for_as_long_as_it_advances(server, get):
    server.breaks_after = 400
    assert contents(get().parent) == PARTS
    starts = [headers["Range"] for _, path, headers in server.requests if FIRST in path and "Range" in headers]
    assert starts == [f"bytes={start}-" for start in range(0, 5000, 400)]
    server.breaks_after = 0
    server.repositories["org/other"] = PARTS
    with pytest.raises(ModelError, match="broke off"):
        get("org/other")


@pytest.mark.parametrize("form", ["seconds", "date", "hub"])
def test_the_pause_is_what_the_hub_asks_for(form, server, get, pauses):
    headers = {
        "seconds": {"Retry-After": 100},
        "date": {"Retry-After": formatdate(time.time() + 100, usegmt=True)},
        "hub": {"RateLimit": '"resolvers";r=0;t=100'},
    }
    faults = [(429, headers[form])]
    server.fault = lambda method, path: faults.pop() if faults and SECOND in path else None
    assert contents(get().parent) == PARTS
    assert pauses == [pytest.approx(100, abs=50)]


@pytest.mark.parametrize(
    ("fault", "tries", "words"),
    [((429, {}), 6, "status 429"), ((429, {"Retry-After": 3600}), 1, "try again in 3600 s"), ((403, {}), 1, "403")],
)
def test_tries_are_bounded(fault, tries, words, server, get):
    server.fault = lambda method, path: fault
    with pytest.raises(ModelError, match=words):
        get()
    assert len(server.requests) == tries


def test_half_of_a_split_file_is_not_a_model(server, get, tmp_path):
    server.fault = lambda method, path: HANG_UP if SECOND in path else None
    with pytest.raises(ModelError, match="broke off"):
        get()
    # This is how 0.2.0 left its caches.
    repository = tmp_path / "cache/hub/models--org--m"
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    write_note(tmp_path, repository / "snapshots" / COMMIT / FIRST)
    with pytest.raises(ModelError, match="not whole"):
        get(hub="never")
    server.fault = lambda method, path: None
    assert contents(get().parent) == PARTS


def test_a_failed_update_is_an_error_and_leaves_the_older_model(server, get, tmp_path):
    older = get()
    server.commit = "d1" * 20
    server.repositories["org/m"] = {name: data * 2 for name, data in PARTS.items()}
    server.fault = lambda method, path: (500, {}) if SECOND in path else None
    with pytest.raises(ModelError, match="status 500"):
        get(hub="always")
    shutil.rmtree(tmp_path / "cache/names")
    assert get(hub="never") == older
    # The hub's own client finds the same file.
    found = huggingface_hub.hf_hub_download("org/m", FIRST, cache_dir=tmp_path / "cache/hub", local_files_only=True)
    assert found == str(older)


def test_a_choice_among_cached_files_is_not_remembered(server, get, pauses):
    server.repositories["org/m"] = {"m-Q8_0.gguf": b"8", "m-Q4_K_M.gguf": b"4"}
    get("org/m:Q8_0")
    server.fault = lambda method, path: HANG_UP
    assert (get().name, pauses) == ("m-Q8_0.gguf", [])
    server.fault = lambda method, path: None
    assert get().name == "m-Q4_K_M.gguf"


@pytest.mark.parametrize("name", ["0123456789abcdef01234567-Q8_0.gguf", "dflash-m-Q8_0.gguf"])
def test_an_older_conversion_or_a_drafter_is_not_served_from_the_cache(name, server, get, checkpoint, tmp_path):
    wrong = tmp_path / "cache/models" / name
    wrong.parent.mkdir(parents=True)
    wrong.write_bytes(b"wrong")
    write_note(tmp_path, wrong)
    server.repositories["org/m"] = contents(checkpoint)
    assert get().read_bytes() == get(str(checkpoint)).read_bytes()


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("config.json", {"model_type": "gpt2"}, "'gpt2' is not supported"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("config.json", {"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ("adapter_config.json", {"r": 8}, "PEFT adapter"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_before_its_weights(file, change, words, server, get, checkpoint):
    edit_json(checkpoint / file, **change)
    server.repositories["org/m"] = contents(checkpoint)
    with pytest.raises(ModelError, match=words):
        get()
    assert not [path for _, path, _ in server.requests if "safetensors" in path]


def test_an_unsupported_gguf_file_is_refused_by_its_first_bytes(server, get, tmp_path):
    data = Tiny("mamba").write(tmp_path / "m.gguf").read_bytes()
    server.repositories["org/m"] = {"m.gguf": data}
    with pytest.raises(ModelError, match="'mamba' is not supported"):
        get(runnable=True)
    assert not any(contents(tmp_path / "cache/hub/models--org--m/blobs").values())
    assert get().read_bytes() == data  # its tokenizer can still be had


def test_stale_shards_are_not_downloaded(server, get, checkpoint):
    stale = "model-00001-of-00001.safetensors"
    expected = get(str(checkpoint)).read_bytes()
    edit_json(checkpoint / "model.safetensors.index.json", weight_map={"lm_head.weight": stale})
    server.repositories["org/m"] = contents(checkpoint) | {stale: b"stale"}
    assert get().read_bytes() == expected
    assert not [path for _, path, _ in server.requests if stale in path]
