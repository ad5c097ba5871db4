"""Choose the kind of dataset, open it, and check that it suits the model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hookrun.common.schema import Config
from hookrun.common.textfiles import TABLE_SUFFIXES
from hookrun.common.usercode import load_builder
from hookrun.data import arrays, arrow, custom, examples, folder, manifest, pictures, synthetic, text
from hookrun.data.labels import check_labels, match_labels
from hookrun.data.samples import Samples, dataset_path, on_the_cpu
from hookrun.data.selection import select, selects
from hookrun.errors import BadInput
from hookrun.models.caveats import collect_caveats, warn
from hookrun.models.loaded import LoadedModel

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
    lacks_tokenizer = input_spec.takes == "text" and input_spec.tokenizer is None
    if dataset.shape or input_spec.takes in examples.UNSUITED or lacks_tokenizer:
        return synthetic.open_synthetic(config, loaded)
    return examples.open_examples(config, loaded)


def _open_path(config: Config, loaded: LoadedModel, path: Path) -> Samples:
    suffix = path.suffix.lower()
    reads_text = loaded.input_spec.tokenizer is not None or loaded.input_spec.takes == "text"
    if path.is_dir() and (arrow.is_saved_dataset(path) or (reads_text and arrow.files_in(path))):
        return manifest.open_manifest(config, loaded)
    if suffix in arrays.READERS and not path.is_dir():
        return arrays.open_arrays(config, loaded)
    if path.is_dir() or path.name.lower().endswith(folder.SUFFIXES):
        return folder.open_folder(config, loaded)
    if suffix in _TEXTS and (reads_text or loaded.input_spec.transform_is_users) and not config.dataset.input_column:
        return text.open_text(config, loaded)
    if suffix in TABLE_SUFFIXES or suffix in _TEXTS:  # for a model of pictures, a text file is a list of them
        return manifest.open_manifest(config, loaded)
    raise BadInput(
        f"hookrun cannot tell what kind of data {path} is. It reads pictures, sounds, NIfTI volumes, videos, .csv, "
        f".tsv, .jsonl, .txt, .parquet, .arrow and {', '.join(arrays.READERS)}. Add dataset=manifest or dataset=text, "
        "or read it in a dataset.factory."
    )


def open_samples(config: Config, loaded: LoadedModel, supplied: Any = None) -> Samples:
    """The configured samples, or those `supplied` from Python: arrays, a Dataset or a DataLoader."""
    chooses = selects(config.dataset)
    whole = replace(config, dataset=replace(config.dataset, limit=None)) if chooses else config
    with on_the_cpu(), collect_caveats() as caveats:
        if supplied is not None:
            samples = custom.open_supplied(whole, loaded, supplied)
        else:
            samples = load_builder(config.dataset._target_, "dataset")(whole, loaded)
        _check_weights(loaded, samples)
        _check_preprocessing(config, loaded, samples)
        match_labels(config, loaded, samples)
        if chooses:
            samples = select(samples, config)
        if config.target in ("label", "loss"):
            check_labels(config, loaded, samples)
    samples.caveats += caveats
    return samples


def _check_weights(loaded: LoadedModel, samples: Samples) -> None:
    if not loaded.missing_weights:
        return
    problem = f"The pretrained weights of {loaded.name} cannot be had: {loaded.missing_weights}."
    if samples.provenance["kind"] not in ("samples", "synthetic"):
        raise BadInput(
            f"{problem} Give a file with model.checkpoint=, or use random weights with model.pretrained=false."
        )
    detail = f"{problem} Going on with RANDOM WEIGHTS: the results say nothing about the trained model."
    warn("random_weights", detail, "Give a file with model.checkpoint=.")


def _check_preprocessing(config: Config, loaded: LoadedModel, samples: Samples) -> None:
    holds, input_spec = samples.holds, loaded.input_spec
    if input_spec.notice and holds in ("pictures", "text", "videos", input_spec.takes):
        warn("preprocessing_assumed", input_spec.notice, "Change it with preprocess.KEY= or preprocess.factory=.")
    if config.dataset.max_length is not None and (holds not in ("text", "pairs") or input_spec.tokenizer is None):
        raise BadInput("dataset.max_length cuts what a tokenizer makes of text, so it has no effect here. Remove it.")
    if config.dataset.chat is True and (holds != "text" or input_spec.tokenizer is None):
        raise BadInput("dataset.chat=true applies a tokenizer's chat template to text, and there is none. Remove it.")
    effective = pictures.KEYS if holds in ("pictures", "text") else samples.preprocess_keys
    for key, value in vars(config.preprocess).items():
        if value is not None and key not in effective:
            why = ": these samples go to the model as they are" if holds == "tensors" else f" on these {holds}"
            raise BadInput(f"preprocess.{key} has no effect{why}. Remove it.")
