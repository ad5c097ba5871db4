"""Published weights, against a hub of our own on the loopback interface."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import timm
import torch
import torchvision
from huggingface_hub import constants
from intake import build, causes, opened, save_pictures
from safetensors.torch import save

from hookrun.errors import BadInput
from hookrun.models import downloads

NAME, WEIGHTS = "test_resnet.r160_in1k", "/timm/test_resnet.r160_in1k/resolve/main/model.safetensors"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        if self.server.silent:
            self.server.closing.wait()
            return
        if self.server.gated:
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()
            return
        content = self.server.files.get(self.path)
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", "c" * 40)
        if content is None and self.server.files:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("ETag", f'"{hashlib.sha256(content or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.files.get(self.path, b""))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.asked, server.silent, server.closing = {}, [], False, threading.Event()
    server.gated = False
    server.url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(downloads, "_silent_until", {})
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def test_timm_weights_are_fetched_once_and_then_cost_no_request(hub, caplog):
    state = timm.create_model(NAME).state_dict()
    hub.files[WEIGHTS] = save(state)
    build("timm", NAME)
    hub.asked.clear()
    built = build("timm", NAME)
    assert (built.weights, built.output_names[1], hub.asked) == ("pretrained", "goldfish", [])
    torch.testing.assert_close(built.module.state_dict(), state)
    reheaded = build("timm", NAME, kwargs={"num_classes": 5})
    assert (reheaded.output_names, causes(reheaded), causes(built)) == (None, ["random_weights"], [])
    assert "head is RANDOM" in caplog.text


def test_torchvision_weights_are_fetched_once(hub, tmp_path, monkeypatch):
    state = torchvision.models.squeezenet1_1().state_dict()
    torch.save(state, tmp_path / "squeezenet.pth")
    hub.files["/squeezenet.pth"] = (tmp_path / "squeezenet.pth").read_bytes()
    monkeypatch.setattr(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.value, "url", f"{hub.url}/squeezenet.pth")
    build("torchvision", "squeezenet1_1")
    hub.asked.clear()
    built = build("torchvision", "squeezenet1_1")
    assert (built.weights, built.output_names[1], hub.asked) == ("pretrained", "goldfish", [])
    torch.testing.assert_close(built.module.state_dict(), state)


def test_hf_fetches_only_what_the_cache_lacks(hub, tmp_path):
    tiny_hf = pytest.importorskip("tiny_hf")
    for file in tiny_hf.save_vit(tmp_path / "vit").iterdir():
        for revision in ("main", "c" * 40):
            hub.files[f"/lab/vit/resolve/{revision}/{file.name}"] = file.read_bytes()
    assert build("hf", "lab/vit", pretrained=False).weights == "random"
    assert not any("safetensors" in path for path in hub.asked)
    assert build("hf", "lab/vit").weights == "pretrained"
    hub.asked.clear()
    built = build("hf", "lab/vit")
    assert (built.provenance["revision"], built.input_spec.notice, hub.asked) == ("c" * 40, "", [])


@pytest.mark.parametrize(("silent", "reason"), [(False, "HTTP 404"), (True, "did not answer")])
def test_without_weights_only_the_packaged_data_runs(hub, tmp_path, monkeypatch, caplog, silent, reason):
    hub.silent = silent
    if silent:
        monkeypatch.setattr(downloads, "patience", lambda _: 0.2)
    built = build("timm", NAME)
    assert built.provenance["weights"] == "random"
    assert reason in built.provenance["missing_weights"]
    assert causes(opened(built)) == ["random_weights"]
    assert "RANDOM WEIGHTS" in caplog.text
    for own in ({"path": save_pictures(tmp_path / "own", "a.png")}, {"supplied": torch.zeros(1, 3, 8, 8)}):
        with pytest.raises(BadInput, match=r"model\.pretrained=false"):
            opened(built, **own)
    with pytest.raises(BadInput, match=reason):
        build("timm", NAME, pretrained=True)
    assert len(hub.asked) == (1 if silent else 2)  # a silent server is waited for once


@pytest.mark.parametrize(("source", "name"), [("hf", "lab/gated"), ("timm", NAME)])
def test_a_gated_model_says_how_to_log_in(hub, source, name):
    hub.gated = True
    with pytest.raises(BadInput, match=r"is gated.*hf auth login"):
        build(source, name, pretrained=True)


def test_a_checkpoint_takes_the_place_of_the_download(hub, tmp_path):
    torch.save(timm.create_model(NAME).state_dict(), tmp_path / "own.pth")
    built = build("timm", NAME, checkpoint=str(tmp_path / "own.pth"))
    assert (built.weights, built.output_names, hub.asked) == ("checkpoint", None, [])
