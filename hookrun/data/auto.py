"""The kind of dataset, told from what the user pointed at."""

from pathlib import Path

from hookrun.common.schema import Config
from hookrun.data import arrayfiles, arrays, custom, examples, folder, manifest, pictures, synthetic, text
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
    if suffix in arrayfiles.READERS:
        return arrays.open_arrays(config, loaded)
    reads_text = loaded.input_spec.tokenizer is not None or loaded.input_spec.takes == "text"
    if suffix in _TEXTS and (reads_text or loaded.input_spec.transform_is_users) and not config.dataset.input_column:
        return text.open_text(config, loaded)
    if suffix in _TABLES or suffix in _TEXTS:  # for a model of pictures, a text file is a list of them
        return manifest.open_manifest(config, loaded)
    raise BadInput(
        f"hookrun cannot tell what kind of data {path} is. It reads folders of pictures, .csv, .tsv, .jsonl, .txt and "
        f"{', '.join(arrayfiles.READERS)}. Add dataset=manifest or dataset=text, or read it in a dataset.factory."
    )
