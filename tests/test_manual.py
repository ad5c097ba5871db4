"""The manual's commands and snippets run in order and give what it says, and it names every cause."""

import re
import shlex
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
from PIL import Image

import hookrun
from hookrun.common.causes import CAUSES
from hookrun.data.examples import PHOTOGRAPHS

ROOT = Path(__file__).parents[1]
# For each page, in the order of its commands that record: arrays that the file must hold, with their shapes.
RECORDED = {
    "README.md": [
        {"blocks.11.attn/activation": (8, 197, 192), "blocks.11.attn/gradient": (8, 197, 192)},
        {"layer4/activation": (8, 512, 7, 7), "layer4/gradcam": (8, 7, 7)},
        {f"blocks.{block}.attn/attention": (2, 3, 197, 197) for block in range(12)},
    ],
    "docs/causes.md": [
        {"backbone.layer4/gradient": ANY, "backbone.layer4.1.bn2/input_gradient": ANY},
        {"backbone.layer4/gradient": ANY},
        {"main/gradient": ANY, "lstm/gradient.0": ANY},
        {"encoder.layers.1.self_attn/activation.0": ANY, "encoder.layers.1.self_attn/attention": ANY},
        {f"blocks.11.attn.attn_drop/{kind}": (8, 3, 197, 197) for kind in ("activation", "gradient")},
    ],
    "docs/attribution.md": [
        {"layer4/gradcam": (8, 7, 7), "saliency": (8, 3, 224, 224)},
        {"rollout": (8, 14, 14), "attention_relevance": (8, 14, 14)},
        {"Occlusion": (1, 3, 224, 224)},
        {"positive": (2, 3, 224, 224), "layer4/strongest": (2, 7, 7)},
    ],
    "docs/edits.md": [{"blocks.11.attn/edit": (2,)}, {f"blocks.{block}/lens": (2,) for block in (9, 10, 11)}],
    "docs/python.md": [],
    "docs/probing.md": [
        {f"layer{n}.{m}/activation": (8, 32 << n) for n in (1, 2, 3, 4) for m in (0, 1)},
        {"layer4/gradcam": (8, 7, 7)},
        {"layer4/stats/mean": (512,)},
    ],
    "docs/format.md": [{"blocks.11.attn/gradient": (8, 197, 192)}],
}
# What the page's commands and snippets must print.
PRINTED = {
    "README.md": [r"layer4 +Sequential .*512x7x7", r"astronaut\S* \(512, 7, 7\) \(224, 224\)"],
    "docs/causes.md": [r"attn_drop .*fused_attention", r"(?s)(puzzles\.py:\d+.*){3}"],
    "docs/attribution.md": [r"No differences\.", r"attribution: \[gradcam, saliency\]"],
    "docs/edits.md": [r"An effect is the edited target", r"edit\.head\n0 +-?\d"],
    "docs/python.md": [r"layer4 +gradcam +fired", r"tensor\(\d", r"fc\.weight"],
    "docs/probing.md": [r"layer4\.1 +\d\.\d+ ± \d\.\d+ +0\.500", r"layer1\.0 +layer", r"\(8, 8\)"],
    "docs/format.md": [r"\(197, 192\) \['sample', 'token', 'feature'\]", r"blocks\.11\.attn gradient fired"],
}
WRITTEN = {"README.md": "maps.html", "docs/probing.md": "errors.pdf"}


def sound_arrays(path, command):
    """The shapes of a file's tensors, once its report and its values are seen to be sound."""
    shapes = {}
    with hookrun.open(path) as results:
        assert results.rows and not list(results.damaged_rows()), command
        for row in results.rows:
            is_the_puzzle = "unused_branch" in command and row.cause == "unused_output"
            assert (row.status == "fired" or is_the_puzzle) and "unknown" not in row.cause, (command, row)
            if row.status == "fired":
                run = results.run(row.run)
                name = "stats/mean" if row.tensor == "stats" else row.tensor
                values = (run[row.layer] if row.layer else run.attributions)[name][:]
                assert np.isfinite(values).all() and values.any(), (command, row)
                shapes[f"{row.layer}/{name}".lstrip("/")] = values.shape
    return shapes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", RECORDED)
def test_a_page_runs(page, hookrun_cli, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MPLBACKEND", "agg")
    for number, path in enumerate(sorted(PHOTOGRAPHS.glob("*.jpg"))):
        (tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(tmp_path / "photos" / "ab"[number % 2] / path.name)
    names, printed, recorded = {}, "", []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        if language == "python":
            exec(block, names)
            printed += capsys.readouterr().out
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
            printed += outcome.out
            if written := re.search(r"^Results: (.*)", outcome.out, re.MULTILINE):
                recorded.append(sound_arrays(written[1], line))
    for shapes, expected in zip(recorded, RECORDED[page], strict=True):
        assert {name: shapes[name] for name in expected.keys() & shapes} == expected, shapes
    assert [pattern for pattern in PRINTED.get(page, ()) if not re.search(pattern, printed)] == [], printed
    assert page not in WRITTEN or Path(WRITTEN[page]).stat().st_size > 5000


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
            "+experiment=fused_attention dataset.limit=1 model.pretrained=false",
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
