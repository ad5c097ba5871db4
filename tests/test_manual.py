"""The manual's commands and snippets run, in order, and it names every cause."""

import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

import hookrun
from hookrun.common.causes import CAUSES
from hookrun.data.examples import PHOTOGRAPHS

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{name}.md" for name in ("causes", "attribution", "python", "probing", "format"))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs(page, hookrun_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    for number, path in enumerate(sorted(PHOTOGRAPHS.glob("*.jpg"))):
        (tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(tmp_path / "photos" / "ab"[number % 2] / path.name)
    names, ran = {}, 0
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        if language == "python":
            exec(block, names)
            ran += 1
            if name := re.match(r"# (\w+\.py)\n", block):
                Path(name[1]).write_text(block)
        elif language == "yaml":
            Path(block.split()[1]).write_text(block)
        for line in re.findall(r"^(?:hookrun|\./run) (.*)", block, re.MULTILINE) if language in ("sh", "bash") else ():
            words = shlex.split(line, comments=True)
            offline = (
                ["model.pretrained=false"] if "dataset.path=photos" in words and "model=custom" not in words else []
            )
            outcome = hookrun_cli(*words, *offline)
            assert outcome.status == 0, (line, outcome.err)
            ran += 1
    assert ran


def test_every_cause_is_documented():
    documented = set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "causes.md").read_text("utf-8"), re.MULTILINE))
    assert documented == CAUSES.keys()


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            "+experiment=frozen_backbone",
            {
                ("backbone.layer4", "gradient"): "fired frozen",
                ("backbone.layer4.1.bn2", "input_gradient"): "fired frozen,module_hook_fails",
            },
        ),
        (
            "+experiment=frozen_backbone model.kwargs.backbone_no_grad=true",
            {("backbone.layer4", "activation"): "fired ", ("backbone.layer4", "gradient"): "skipped no_grad"},
        ),
        (
            "+experiment=unused_branch",
            {
                ("main", "gradient"): "fired ",
                ("side", "gradient"): "skipped unused_output",
                ("lstm", "gradient.0"): "fired ",
                ("lstm", "gradient.1.0"): "skipped unused_output",
            },
        ),
        (
            "+experiment=transformer_encoder",
            {
                ("encoder.layers.1.self_attn", "activation.0"): "fired nested_tensor",
                ("encoder.layers.1.self_attn", "attention"): "fired ",
            },
        ),
        (
            "+experiment=fused_attention dataset.limit=1",
            {("blocks.11.attn.attn_drop", "gradient"): "fired fused_attention"},
        ),
        ("+experiment=hidden_hooks", {("features", "gradient"): "fired foreign_hook"}),
    ],
)
def test_the_experiments_say_what_the_manual_says(hookrun_cli, overrides, expected):
    assert hookrun_cli(*overrides.split(), "output=a.h5").status == 0
    with hookrun.open("a.h5") as results:
        found = {(row.layer, row.tensor): f"{row.status} {row.cause}" for row in results.rows}
        for row in results.rows:
            if row.cause == "no_grad":
                file, line = re.search(r"at (\S+):(\d+)", row.detail).groups()
                assert "with torch.no_grad():" in (ROOT / file).read_text().splitlines()[int(line) - 1]
    assert {key: found[key] for key in expected} == expected
