"""The commands and their flags."""

import argparse
import textwrap
from typing import NoReturn

import hookrun
from hookrun.common.messages import did_you_mean
from hookrun.common.schema import KEYS
from hookrun.errors import BadInput

_USAGE = """hookrun [KEY=VALUE ...]            one run, one results file
       hookrun -m KEY=A,B ...             a sweep: many runs, still one file
       hookrun layers [KEY=VALUE ...]     the layers, and which hooks would fail
       hookrun hooks [KEY=VALUE ...]      the hooks that the model already has
       hookrun show FILE                  a results file's report and contents
       hookrun report FILE [-o PAGE]      one self-contained HTML page
       hookrun verify FILE                recompute some rows, and compare
       hookrun compare FILE [OTHER]       how alike the layers are: CKA or RSA
       hookrun probe FILE                 each layer's linear probe of a label
       hookrun export FILE -o OUT         a figure, a table or a volume's maps"""

ANALYSES = ("compare", "probe", "export")

_SUMMARY = "Record activations, gradients and attributions, with no silent hook."

_EXAMPLES = """examples:
  hookrun model=deit_tiny layers=blocks.11.attn
  hookrun model=resnet18 dataset.path=photos attribution=gradcam output=cams.h5
  hookrun -m model=deit_tiny 'layers=glob(blocks.*.attn)' hook=forward,tensor

exit status: 0 done, 1 failed, 2 bad input, 3 skipped under strict=true,
130 interrupted"""

_DESCRIPTIONS = {
    "layers": "List the model's layers: type, output shape, and whether a plain hook works there.",
    "hooks": "List the hooks that the model already has.",
    "show": "Print the report and the contents of a results file.",
    "report": "Write one self-contained HTML page from a results file.",
    "verify": "Recompute a sample of a results file's rows from its own config, and compare.",
    "compare": "Compare every layer with every layer, on the samples whose ids both sides have.",
    "probe": "Score a cross-validated linear probe of each layer, beside chance.",
    "export": "Write chosen samples as a figure of their maps, as a table, or as NIfTI volumes.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    command = argv[0] if argv and argv[0] in _DESCRIPTIONS else "run"
    parser = _parser(command)
    arguments, unknown = parser.parse_known_intermixed_args(argv if command == "run" else argv[1:])
    if unknown:
        flags = (flag for action in parser._actions for flag in action.option_strings)
        hint = did_you_mean(unknown[0], flags, 1)
        if not hint and unknown[0].startswith("--") and hasattr(arguments, "overrides"):
            hint = f" Keys take no dashes: {unknown[0][2:].partition('=')[0].replace('-', '_')}=VALUE."
        raise BadInput(f"`{parser.prog}` does not take {unknown[0]}.{hint}")
    arguments.command, arguments.argv = command, argv
    return arguments


def _parser(command: str) -> _Parser:
    if command == "run":
        formatter = argparse.RawDescriptionHelpFormatter
        epilog = f"{_key_list()}\n\n{_EXAMPLES}"
        parser = _Parser("hookrun", _USAGE, _SUMMARY, epilog, formatter_class=formatter, allow_abbrev=False)
        _add_run_flags(parser)
    else:
        parser = _Parser(f"hookrun {command}", description=_DESCRIPTIONS[command], allow_abbrev=False)
    add = parser.add_argument
    if command in ANALYSES:
        _add_analysis_flags(parser, command)
        return parser
    if command in ("show", "report", "verify"):
        add("file", metavar="FILE", help="a results file")
    if command in ("run", "layers", "hooks"):
        add("--config-name", "-cn", metavar="FILE", help="your own root config")
        add("--config-dir", "-cd", "--config-path", "-cp", dest="folders", action="append", default=[], metavar="DIR",
            help="a folder of your own configs")  # fmt: skip
    if command not in ("show", "report"):
        add("overrides", nargs="*", metavar="KEY=VALUE", help="overrides, in Hydra's syntax")
    if command in ("layers", "hooks", "show"):
        add("--json", action="store_true", help="print JSON")
    if command == "show":
        add("--all", action="store_true", help="list every row and dataset of a long report")
        add("--config", action="store_true", help="print the config, which hookrun runs as it is")
        add("--run", type=int, metavar="N", help="one run of a sweep")
    if command == "report":
        add("--output", "-o", metavar="PAGE", help="where to write it; unset: beside FILE, as .html")
        add("--overwrite", action="store_true", help="replace a file that is not a hookrun page")
    if command == "verify":
        add("--all", action="store_true", help="recompute every row")
        add("--trust", action="store_true", help="run the code that the file names")
    return parser


def _add_analysis_flags(parser: _Parser, command: str) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a results file")
    if command == "compare":
        add("other", nargs="?", metavar="OTHER", help="another, or a CSV table of dissimilarities; unset: FILE")
        add("--method", type=str.lower, choices=("cka", "rsa"), help="unset: cka, and rsa against a table")
    if command == "probe":
        add("--label", default="label", metavar="COLUMN", help="the samples' column to predict; unset: label")
        add("--group", metavar="COLUMN", help="samples with one value here stay on one side of each split")
        add("--task", default="auto", choices=("auto", "classes", "numbers"), help="what the column holds")
    if command == "export":
        add("--output", "-o", required=True, metavar="OUT", help=".png, .pdf, .svg; .csv, .parquet; .nii.gz")
        add("--where", metavar="COND", help="a condition on the samples' columns, such as 'label!=prediction'")
        add("--top", type=int, metavar="N", help="the N samples that rank highest")
        add("--by", metavar="COLUMN", help="what ranks them; unset: confidence, or else their order")
        add("--lowest", action="store_true", help="rank from the lowest value")
        add("--trust", action="store_true", help="run the code that the file names, to read its pictures")
    else:
        add("--output", "-o", metavar="OUT", help="a plot (.png, .pdf, .svg) or a table (.csv, .parquet)")
        add("--json", action="store_true", help="print JSON")
        add("--reduce", choices=("none", "mean"), help="flatten each sample's tensor, or average over its positions")
    add("--layers", action="append", metavar="PATTERN", help="only these layers; it may be given several times")
    add("--tensor", metavar="NAME", help="which of each layer's tensors or maps")
    add("--run", type=int, metavar="N", help="one run of FILE's sweep")
    add("--overwrite", action="store_true", help="replace OUT if it exists")


def _key_list() -> str:
    """A line or more for each key that the schema declares."""
    column = max(map(len, KEYS)) + 2
    lines = ["keys (the default first):"]
    for name, declared in KEYS.items():
        start = f"  {name:<{column}}"
        lines += textwrap.wrap(declared.help, 80, initial_indent=start, subsequent_indent=" " * len(start))
    return "\n".join(lines)


def _add_run_flags(parser: _Parser) -> None:
    add = parser.add_argument
    add("--version", action="version", version=f"hookrun {hookrun.__version__}")
    add("--hydra-help", action="help", help=argparse.SUPPRESS)
    add("--multirun", "-m", action="store_true", default=None, help="sweep over the comma-separated values")
    add("--run", "-r", action="store_false", dest="multirun", default=None, help="one run, whatever hydra.mode says")
    add("--cfg", "-c", choices=("job", "hydra", "all"), help="print the config, and run nothing")
    add("--package", "-p", metavar="KEY", help="with --cfg: print this part alone")
    add("--resolve", action="store_true", help=argparse.SUPPRESS)  # the job's keys are always printed resolved
    add("--info", "-i", nargs="?", const="all", metavar="TOPIC",
        choices=("all", "config", "defaults", "defaults-tree", "plugins", "searchpath"),
        help="print what Hydra sees: defaults, plugins, searchpath, ...")  # fmt: skip
