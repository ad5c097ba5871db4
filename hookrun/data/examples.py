"""The samples that come with hookrun."""

from pathlib import Path

from hookrun.common.schema import Config
from hookrun.data.folder import Files, list_files
from hookrun.data.samples import Samples, check_keys
from hookrun.data.text import Documents, Texts
from hookrun.errors import BadInput
from hookrun.models.loaded import LoadedModel

PHOTOGRAPHS = Path(__file__).with_name("photographs")
UNSUITED = ("arrays", "sounds", "videos")  # what a model may take, and none of these samples is
SENTENCES = (
    "The capital of France is",
    "A cat sat on the warm roof and watched the birds.",
    "What a dull, overlong film.",
    "I loved every minute of it!",
    "The keys to the cabinet are on the table by the door, under the letters.",
    "Water boils at one hundred degrees.",
)


def open_examples(config: Config, loaded: LoadedModel) -> Samples:
    check_keys(config.dataset, "the packaged samples")
    provenance = {"kind": "samples"}
    if loaded.input_spec.takes in UNSUITED:
        raise BadInput(f"{loaded.name} takes neither photographs nor text. Use dataset=synthetic or dataset.path=.")
    if loaded.input_spec.takes == "text":
        return Texts(config, loaded, Documents(SENTENCES, "packaged sentence {}".format), provenance)
    names = list_files(PHOTOGRAPHS)
    return Files(config, loaded, [str(PHOTOGRAPHS / name) for name in names], provenance, ids=names)
