"""The kind of dataset, told from what the user pointed at."""

from pathlib import Path

from hookrun.data import arrayfiles, arrays, custom, examples, folder, manifest, pictures, synthetic, text
from hookrun.data.samples import Samples, dataset_path
from hookrun.errors import BadInput
from hookrun.schema import Config
from hookrun.subject import Subject

_TABLES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".xlsx", ".xls", ".ods", ".parquet")
_TEXTS = (".txt", ".text", ".md", ".lst", "")


def open_auto(config: Config, subject: Subject) -> Samples:
    dataset, intake = config.dataset, subject.intake
    if dataset.factory:
        return custom.open_custom(config, subject)
    if dataset.path is not None:
        return _open_path(config, subject, dataset_path(dataset, "auto"))
    if dataset.name:
        from hookrun.data.from_torchvision import open_torchvision

        return open_torchvision(config, subject)
    if dataset.shape or intake.takes == "arrays" or (intake.takes == "text" and intake.tokenizer is None):
        return synthetic.open_synthetic(config, subject)
    return examples.open_examples(config, subject)


def _open_path(config: Config, subject: Subject, path: Path) -> Samples:
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in pictures.SUFFIXES:
        return folder.open_folder(config, subject)
    if suffix in arrayfiles.READERS:
        return arrays.open_arrays(config, subject)
    reads_text = subject.intake.tokenizer is not None or subject.intake.takes == "text"
    if suffix in _TEXTS and (reads_text or subject.intake.transform_is_users) and not config.dataset.input_column:
        return text.open_text(config, subject)
    if suffix in _TABLES or suffix in _TEXTS:  # for a model of pictures, a text file is a list of them
        return manifest.open_manifest(config, subject)
    raise BadInput(
        f"hookrun cannot tell what kind of data {path} is. It reads folders of pictures, .csv, .tsv, .jsonl, .txt and "
        f"{', '.join(arrayfiles.READERS)}. Add dataset=manifest or dataset=text, or read it in a dataset.factory."
    )
