"""peft adapters, such as LoRA. Their layers are put into the model, whose own layers keep their names."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hookrun.common.messages import count, some
from hookrun.common.schema import ModelConfig
from hookrun.common.textfiles import existing_path
from hookrun.errors import BadInput
from hookrun.models import downloads
from hookrun.models.loaded import LoadedModel
from hookrun.tensors import trees
from hookrun.tensors.files import load_tensor_file

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_WRAPPER = "base_model.model."  # ahead of the model's own names, in an adapter's file
_CLASSES = {  # transformers' Auto class for each of peft's tasks
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}


@dataclass
class Adapter:
    name: str
    folder: Path
    settings: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def base(self) -> str:
        """The model that it was trained on."""
        base = self.settings.get("base_model_name_or_path")
        if not base or (str(base).startswith((".", "/", "~")) and not Path(base).expanduser().exists()):
            why = f"its base model, {base}, does not exist here" if base else "it does not name its base model"
            raise BadInput(f"{self.name} is an adapter, and {why}. Use model.name=BASE model.adapter={self.name}.")
        return str(base)

    @property
    def auto_class(self) -> str | None:
        return _CLASSES.get(str(self.settings.get("task_type")))

    @property
    def class_count(self) -> int | None:
        """The outputs of a classifier's head that was trained with it."""
        names = (f"{_WRAPPER}{head}.weight" for head in ("classifier", "score", "classifier.out_proj"))
        return next((len(self.tensors[name]) for name in names if name in self.tensors), None)

    @property
    def has_preprocessor(self) -> bool:
        return any((self.folder / f"{part}_config.json").is_file() for part in ("tokenizer", "preprocessor"))

    def lacking(self, names: Iterable[str]) -> list[str]:
        """Those of the model's tensors that the adapter does not replace."""
        return [name for name in names if _WRAPPER + name not in self.tensors]


def is_adapter(name: str) -> bool:
    """Whether `name` is a folder with an adapter, and with no model of its own."""
    folder = Path(name)
    whole = [*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")] if folder.is_dir() else []
    return (folder / _CONFIG).is_file() and not whole


def read_adapter(name: str, model: ModelConfig) -> Adapter:
    """From a folder, or from the Hub."""
    if Path(name).exists() or name.startswith((".", "/", "~")) or name.count("/") != 1:
        folder = existing_path(name, "model.adapter")
    else:
        try:
            downloads.hub_file(name, _WEIGHTS, downloads.patience(model))
            folder = downloads.hub_file(name, [_CONFIG], downloads.patience(model)).parent
        except downloads.Unavailable as reason:
            raise BadInput(f"model.adapter: {name} is no folder, and cannot be had from the Hub: {reason}.") from None
    weights = next((folder / file for file in _WEIGHTS if (folder / file).is_file()), None)
    if weights is None or not (folder / _CONFIG).is_file():
        raise BadInput(f"{name} is not a peft adapter, which is a folder with {_CONFIG} and {_WEIGHTS[0]}.")
    return Adapter(name, folder, json.loads((folder / _CONFIG).read_bytes()), dict(load_tensor_file(weights)))


def apply_adapter(loaded: LoadedModel, adapter: Adapter) -> None:
    """Refuses one with a tensor that finds no place, and one that works only through peft's own wrapper."""
    try:
        import peft
    except ImportError:
        raise BadInput(f"The adapter {adapter.name} needs peft: pip install peft") from None
    module, settings = loaded.module, peft.PeftConfig.from_pretrained(str(adapter.folder))
    needs_wrapper = BadInput(
        f"{adapter.name} changes the model's inputs, and not only its layers. Load it with peft, in a model.factory."
    )
    if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
        raise needs_wrapper
    with warnings.catch_warnings(action="ignore"):  # what matters in them is refused below
        wrapper = peft.get_peft_model(module, settings)
        report = wrapper.load_adapter(str(adapter.folder), "default", is_trainable=True, torch_device="cpu")
    for names, fault in ((report.unexpected_keys, "have no place in it"), (report.missing_keys, "are missing")):
        if names:
            shown = some(name.removeprefix(_WRAPPER) for name in names)
            raise BadInput(
                f"The adapter {adapter.name} does not fit {loaded.name}: {count(len(names), 'tensor')} {fault} "
                f"({shown}). It was trained on {adapter.settings.get('base_model_name_or_path')}."
            )
    wrapper.eval()
    if (synthesize := loaded.input_spec.synthesize) is not None:
        example = synthesize(torch.Generator().manual_seed(0))
        if isinstance(example, dict):
            with torch.no_grad():
                batch = trees.map_tensors(lambda tensor: tensor[None], example)
                ours, theirs = (trees.tensors(each(**batch))[0] for each in (module, wrapper))
            if ours.shape != theirs.shape or not torch.allclose(ours, theirs, atol=1e-5, equal_nan=True):
                raise needs_wrapper
    loaded.provenance["adapter"] = {"name": adapter.name, "type": adapter.settings.get("peft_type")}
