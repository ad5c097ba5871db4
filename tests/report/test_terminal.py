import sys
from types import SimpleNamespace

from hookrun.common.messages import printable, table
from hookrun.common.verdicts import ReportRow
from hookrun.report.terminal import report_lines

FIX = "modes.force_grad=true 'layers=[" + ",".join(f"encoder.layers.{number}" for number in range(6)) + "]'"


def lines(rows, **options):
    run = SimpleNamespace(index=0, overrides=(), unreadable={}, provenance={})
    return list(report_lines(SimpleNamespace(rows=rows, runs=[run]), **options))


def row(layer, status="fired", cause="", detail="", fix=""):
    return ReportRow(0, layer, "gradient", status, cause, 1, 8, 8, detail, fix)


def test_only_a_fix_is_wider_than_80_columns_and_it_is_whole():
    name = "vision_model.encoder.layers.11.self_attention.output_projection"
    shown = lines([row(name, "skipped", "no_grad,weights_used_directly", "Some words. " * 20, FIX), row("head")])
    assert [line for line in shown if len(line) > 80] == [f"  fix: {FIX}"]
    assert shown[1] == name
    assert shown[-1] == "2 tensors: 1 fired, 1 skipped."


def test_a_long_report_is_summed_up_by_cause():
    rows = [row(f"a.{n}") for n in range(300)] + [row(f"b.{n}", cause="overwritten") for n in range(150)]
    rows += [row(f"c.{n}", "skipped", "container", f"Holds {n}.", f"layers=c.{n}.0") for n in range(49)]
    rows += [row("d", cause="reused,random")]
    shown = lines(rows)
    assert len(shown) < 30
    assert shown[1].split() == ["skipped", "49", "49", "container"]
    assert shown[-1] == "500 tensors: 451 fired (150 repaired, 1 with a warning), 49 skipped."
    assert "  fix: layers=c.48.0" in lines(rows, everything=True)


def test_users_text_is_neither_markup_nor_control_codes():
    hostile = "[red]é\x1b[2J\r\n\u202e\x9b"
    shown = lines([row(hostile, "skipped", hostile, hostile, hostile)])
    assert all(line.isprintable() for line in shown)
    assert printable(hostile) == r"[red]é\x1b[2J\r\n\u202e\x9b"
    assert printable(hostile) in shown[1]


def test_columns_line_up():
    assert list(table(("a", "b"), [("long", ""), ("x", "y")])) == ["a     b", "long", "x     y"]


def test_random_weights_are_named_by_show(hookrun_cli):
    assert hookrun_cli("model=lstm", "layers=head", "output=a.h5").status == 0
    assert "RANDOM WEIGHTS in lstm" in hookrun_cli("show", "a.h5").out


def test_a_terminal_gets_a_long_message_wrapped_and_a_log_does_not(hookrun_cli, monkeypatch):
    in_log = hookrun_cli("attribution=nothing_like_it").err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    on_screen = hookrun_cli("attribution=nothing_like_it").err
    assert (in_log.count("\n"), on_screen.split()) == (1, in_log.split())
    assert max(map(len, on_screen.splitlines())) <= 80 < len(in_log)


def test_a_sweep_gives_each_warning_once(hookrun_cli):
    words = ["model=custom", "model.factory=hookrun.models.puzzles:Hooked", "layers=head", "dataset.limit=1"]
    assert hookrun_cli("-m", *words, "seed=0,1").err.count("ImageNet's usual preprocessing") == 1
