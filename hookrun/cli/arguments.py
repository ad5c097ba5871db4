"""The commands and their flags."""

import argparse
from typing import NoReturn

import hookrun
from hookrun.common.messages import did_you_mean
from hookrun.errors import BadInput

_USAGE = """hookrun [KEY=VALUE ...]            one run, one results file
       hookrun -m KEY=A,B ...             a sweep: many runs, still one file
       hookrun layers [KEY=VALUE ...]     the layers, and which hooks would fail
       hookrun hooks [KEY=VALUE ...]      the hooks that the model already has
       hookrun show FILE                  a results file's report and contents
       hookrun report FILE [-o PAGE]      one self-contained HTML page
       hookrun verify FILE                recompute some rows, and compare"""

_SUMMARY = "Record activations, gradients and attributions, with no silent hook."

_KEYS = """keys (the default first):
  model        deit_tiny, resnet18, resnet50, swin_tiny, vit_b_16, lstm,
               transformer_encoder, any timm name, timm, torchvision, hf, custom
               model.name .factory .kwargs .checkpoint .pretrained
               .trust_remote_code
  dataset      auto, samples, folder, manifest, arrays, text, synthetic,
               torchvision, custom. dataset.path= alone is usually enough.
               dataset.path .limit .root .input_column .label_column .classes
               .name .split .factory .kwargs .max_length .shape .on_error
  preprocess   preprocess.size .resize .mean .std .interpolation .factory
  layers       blocks.11.attn, blocks.-1, blocks.0-3, blocks.*.attn, **.drop,
               type:Conv2d, re:PATTERN, @model, a list, or glob(...) under -m
  hook         tensor, forward, forward_pre, full_backward, attention, none
  modes        modes.eval .no_grad .fast_path .force_grad
  target       predicted, label, loss, sum, a class index, file.py:fn
  reduce       none, mean, max, cls, last
  attribution  gradcam, gradcam_pp, hirescam, layercam, grad_x_activation,
               saliency, input_x_gradient, smoothgrad, integrated_gradients,
               rollout, attention_relevance, captum.ClassName
  metrics      deletion, insertion, randomization
  and          attribution_options axes device precision tf32 dtype compression
               batch_size workers seed shards shard output overwrite strict

examples:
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
        parser = _Parser("hookrun", _USAGE, _SUMMARY, _KEYS, formatter_class=formatter, allow_abbrev=False)
        _add_run_flags(parser)
    else:
        parser = _Parser(f"hookrun {command}", description=_DESCRIPTIONS[command], allow_abbrev=False)
    add = parser.add_argument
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
