"""Two small sequence models, for trying hookrun on recurrent layers and on PyTorch's fused encoder."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from hookrun.common.schema import Config
from hookrun.errors import BadInput
from hookrun.models.building import check_keys, construct, origin
from hookrun.models.loaded import InputSpec, LoadedModel
from hookrun.models.preprocessing import set_preprocessing

STEPS = 12  # of the longest synthetic sequence


class LSTMClassifier(nn.Module):
    """Classifies (batch, step, feature) by the last step's output."""

    def __init__(
        self,
        input_size: int = 8,
        hidden_size: int = 32,
        num_layers: int = 2,
        bidirectional: bool = False,
        num_classes: int = 4,
    ) -> None:
        super().__init__()
        self.input_size = input_size
        self.lstm = nn.LSTM(input_size, hidden_size, num_layers, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(hidden_size * (1 + bidirectional), num_classes)

    def forward(self, x: Tensor) -> Tensor:
        _check_shape(x, self.input_size)
        output, _ = self.lstm(x)
        logits: Tensor = self.head(output[:, -1])
        return logits

    def synthesize(self, generator: torch.Generator) -> Tensor:
        return torch.randn(STEPS, self.input_size, generator=generator)


class EncoderClassifier(nn.Module):
    """Classifies (batch, step, feature) by the mean over the steps that `attention_mask` marks as real."""

    def __init__(
        self, input_size: int = 8, d_model: int = 32, nhead: int = 4, num_layers: int = 2, num_classes: int = 4
    ) -> None:
        super().__init__()
        self.input_size = input_size
        self.embed = nn.Linear(input_size, d_model)
        layer = nn.TransformerEncoderLayer(d_model, nhead, dim_feedforward=2 * d_model, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers)
        self.head = nn.Linear(d_model, num_classes)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        _check_shape(x, self.input_size)
        real = torch.ones_like(x[..., 0], dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        encoded = self.encoder(self.embed(x), src_key_padding_mask=~real)
        logits: Tensor = self.head(encoded.masked_fill(~real[..., None], 0).sum(1) / real.sum(1, keepdim=True))
        return logits

    def synthesize(self, generator: torch.Generator) -> dict[str, Tensor]:
        steps = int(torch.randint(STEPS // 3, STEPS + 1, (), generator=generator))
        x = torch.randn(steps, self.input_size, generator=generator)
        return {"x": x, "attention_mask": torch.ones(steps, dtype=torch.bool)}


def build_lstm(config: Config) -> LoadedModel:
    return _build(config, "lstm", LSTMClassifier)


def build_transformer_encoder(config: Config) -> LoadedModel:
    return _build(config, "transformer_encoder", EncoderClassifier)


def _build(config: Config, name: str, kind: Callable[..., Any]) -> LoadedModel:
    check_keys(config.model, "built-in")
    if config.model.pretrained is True and not config.model.checkpoint:
        raise BadInput(f"{name} has no pretrained weights. Remove model.pretrained=true, or give model.checkpoint=.")
    built, classes = construct(config, name, lambda: kind(**config.model.kwargs))
    module = cast(LSTMClassifier | EncoderClassifier, built)
    loaded = LoadedModel(
        module,
        name,
        origin(config.model),
        has_logits=True,
        has_class_token=False,
        provenance={"source": "builtin"},
        input_spec=InputSpec("arrays", synthesize=module.synthesize),
        class_count=module.head.out_features,
    )
    loaded.name_outputs(classes)
    set_preprocessing(loaded, config.preprocess, None)
    return loaded


def _check_shape(x: Tensor, features: int) -> None:
    # nn.LSTM would take (batch, feature) for one long sequence, and mix the samples without a word.
    if x.ndim != 3:
        raise BadInput(f"Each sample must be (step, feature), not {tuple(x.shape[1:])}. Save a 3-dimensional array.")
    if x.shape[2] != features:
        raise BadInput(
            f"The samples have {x.shape[2]} features a step, and the model takes {features}. "
            f"Add model.kwargs.input_size={x.shape[2]}."
        )
