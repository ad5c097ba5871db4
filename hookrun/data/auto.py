"""Choose the kind of dataset, open it, and check that it suits the model."""

from pathlib import Path
from typing import Any

from hookrun.common.messages import log
from hookrun.common.schema import Config
from hookrun.common.usercode import load_builder
from hookrun.data import arrays, custom, examples, folder, manifest, pictures, synthetic, text
from hookrun.data.samples import Samples, dataset_path
from hookrun.errors import BadInput
from hookrun.models.loaded import LoadedModel

_TABLES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".xlsx", ".xls", ".ods", ".parquet")
_TEXTS = (".txt", ".text", ".md", ".lst", "")


def open_auto(config: Config, loaded: LoadedModel) -> Samples:
    dataset, input_spec = config.dataset, loaded.input_spec
    if dataset.factory:
        return custom.open_custom(config, loaded)
    if dataset.path is not None:
        return _open_path(config, loaded, dataset_path(dataset, "auto"))
    if dataset.name:
        from hookrun.data.from_torchvision import open_torchvision

        return open_torchvision(config, loaded)
    if dataset.shape or input_spec.takes == "arrays" or (input_spec.takes == "text" and input_spec.tokenizer is None):
        return synthetic.open_synthetic(config, loaded)
    return examples.open_examples(config, loaded)


def _open_path(config: Config, loaded: LoadedModel, path: Path) -> Samples:
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in pictures.SUFFIXES:
        return folder.open_folder(config, loaded)
    if suffix in arrays.READERS:
        return arrays.open_arrays(config, loaded)
    reads_text = loaded.input_spec.tokenizer is not None or loaded.input_spec.takes == "text"
    if suffix in _TEXTS and (reads_text or loaded.input_spec.transform_is_users) and not config.dataset.input_column:
        return text.open_text(config, loaded)
    if suffix in _TABLES or suffix in _TEXTS:  # for a model of pictures, a text file is a list of them
        return manifest.open_manifest(config, loaded)
    raise BadInput(
        f"hookrun cannot tell what kind of data {path} is. It reads folders of pictures, .csv, .tsv, .jsonl, .txt and "
        f"{', '.join(arrays.READERS)}. Add dataset=manifest or dataset=text, or read it in a dataset.factory."
    )


def open_samples(config: Config, loaded: LoadedModel, supplied: Any = None) -> Samples:
    """The configured samples, or those `supplied` from Python: arrays, a Dataset or a DataLoader."""
    if supplied is not None:
        samples = custom.open_supplied(config, loaded, supplied)
    else:
        samples = load_builder(config.dataset._target_, "dataset")(config, loaded)
    _check_weights(loaded, samples)
    _check_preprocessing(config, loaded, samples)
    _check_class_order(config, loaded, samples)
    return samples


def _check_weights(loaded: LoadedModel, samples: Samples) -> None:
    if not loaded.missing_weights:
        return
    problem = f"The pretrained weights of {loaded.name} cannot be had: {loaded.missing_weights}."
    if samples.provenance["kind"] not in ("samples", "synthetic"):
        raise BadInput(
            f"{problem} Give a file with model.checkpoint=, or use random weights with model.pretrained=false."
        )
    log.warning("%s Going on with RANDOM WEIGHTS: the results say nothing about the trained model.", problem)


def _check_preprocessing(config: Config, loaded: LoadedModel, samples: Samples) -> None:
    holds = samples.holds
    if holds == "pictures" and loaded.input_spec.notice:
        log.warning("%s", loaded.input_spec.notice)
    if config.dataset.max_length is not None and (holds != "text" or loaded.input_spec.tokenizer is None):
        raise BadInput("dataset.max_length cuts what a tokenizer makes of text, so it has no effect here. Remove it.")
    for key, value in vars(config.preprocess).items():
        if value is not None and holds == "tensors" and key not in samples.preprocess_keys:
            raise BadInput(f"preprocess.{key} has no effect: these samples go to the model as they are. Remove it.")


def _check_class_order(config: Config, loaded: LoadedModel, samples: Samples) -> None:
    names = samples.class_names
    if not names or config.dataset.classes is not None or config.target not in ("label", "loss"):
        return
    outputs = [name.casefold() for name in loaded.output_names or ()]
    if len(names) != (loaded.class_count or len(names)) or outputs not in ([], [name.casefold() for name in names]):
        log.warning(
            "The data's %d class names are numbered in order (%s), and may not be the model's %s classes. "
            "dataset.classes= gives the model's order.",
            len(names),
            ", ".join(f"{name}={index}" for index, name in enumerate(names[:5])),
            loaded.class_count,
        )
