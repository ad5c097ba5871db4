"""The manual's commands that name a published model or a large input, run on small stand-ins for those."""

import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from media import save_sound, save_video, save_volume, tone

import hookrun

DOCS = Path(__file__).parents[1] / "docs"


def commands(page):
    blocks = re.findall(r"```(?:ba)?sh\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.DOTALL)
    return re.findall(r"^hookrun (.*)", "".join(blocks).replace("\\\n", ""), re.MULTILINE)


# The launchers' commands are run in test_cluster.py and test_jobs.py.
COMMANDS = [
    pytest.param(line, id=f"{page}-{number}")
    for page in ("audit", "media", "sweeps", "text")
    for number, line in enumerate(commands(page))
    if "shards=" not in line
]
SMALLER = {
    "window=1024": "window=8",
    "h.6": "h.1",
    "layers.15": "layers.1",
    "tokens=64": "tokens=3",
    "96,96,96": "6,6,6",
    "model=resnet18,deit_tiny": "model=resnet18",
    "true,false seed=0,1": "true,false preprocess.size=32",
    "audit=all": "audit=all preprocess.size=32",
    "name=r3d_18": "name=r3d_18 preprocess.frames=4 preprocess.size=32",
}
NET = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv3d(1, 4, 3), nn.Softplus(), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(4, 8))
"""


@pytest.fixture
def stand_ins(tmp_path, monkeypatch, text_models):
    tiny_hf, parquet = pytest.importorskip("tiny_hf"), pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr(sys, "path", [*sys.path])
    for folder in ("clips", "scans", "videos"):
        (tmp_path / folder).mkdir()
    save_sound(tmp_path / "clips" / "a.wav", tone(0.2))
    save_volume(tmp_path / "scans" / "a.nii.gz", np.random.default_rng(0).random((7, 8, 9), "f4"))
    save_video(tmp_path / "videos" / "a.mp4", 8)
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "a cat"}]}))
    parquet.write_table(sys.modules["pyarrow"].table({"text": ["a cat sat on a mat"]}), tmp_path / "corpus.parquet")
    tiny_hf.save_wav2vec2(tmp_path / "wav2vec2")
    tiny_hf.save_whisper(tmp_path / "whisper")
    yield {
        "facebook/wav2vec2-base-960h": "wav2vec2",
        "openai/whisper-tiny": "whisper",
        "openai-community/gpt2": text_models["gpt2"],
        "HuggingFaceTB/SmolLM2-135M-Instruct": text_models["chat"],
    }
    sys.modules.pop("net", None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_runs(line, hookrun_cli, stand_ins):
    for written, used in (SMALLER | stand_ins).items():
        line = line.replace(written, used)
    offline = [] if re.search("model=(hf|custom)", line) else ["model.pretrained=false", "dataset.limit=1"]
    outcome = hookrun_cli(*shlex.split(line), *offline)
    assert outcome.status == 0, outcome.err
    with hookrun.open(re.search(r"^Results: (.*)", outcome.out, re.MULTILINE)[1]) as results:
        assert {row.status for row in results.rows} == {"fired"}
        for row in results.rows:
            assert np.isfinite(results.run(row.run)[row.layer][row.tensor].row(0)).all()
