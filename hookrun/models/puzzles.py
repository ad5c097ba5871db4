"""Models on which a plain hook fails, for the configs in `experiment/`. docs/causes.md goes through them."""

from typing import Any

import torch
from torch import Tensor, nn


class TwoInputs(nn.Module):
    """A frozen ResNet for a picture, beside a few numbers about it."""

    def __init__(self, backbone_no_grad: bool = False) -> None:
        from torchvision.models import resnet18

        super().__init__()
        self.backbone_no_grad = backbone_no_grad
        self.backbone = resnet18(num_classes=32).requires_grad_(False)
        self.head = nn.Linear(32 + 4, 3)

    def forward(self, image: Tensor, numbers: Tensor) -> Any:
        if self.backbone_no_grad:
            with torch.no_grad():
                features = self.backbone(image)
        else:
            features = self.backbone(image)
        return self.head(torch.cat([features, numbers], 1))


def images_and_numbers() -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {"image": torch.randn(8, 3, 64, 64, generator=generator), "numbers": torch.randn(8, 4, generator=generator)}


def _block(channels_in: int, channels_out: int) -> nn.Sequential:
    convolution = nn.Conv2d(channels_in, channels_out, 3, stride=2, padding=1)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels_out), nn.LeakyReLU(0.1, inplace=True))


class TwoBranches(nn.Module):
    """Like blocks feed the logits and a side output, and an LSTM's final state is dropped."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.main, self.side = _block(3, 8), _block(8, 8), _block(8, 8)
        self.lstm = nn.LSTM(8, 16, batch_first=True)
        self.head = nn.Linear(16, 3)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        x = self.stem(x)
        columns, _ = self.lstm(self.main(x).mean(2).mT)
        return {"logits": self.head(columns[:, -1]), "side": self.side(x)}


class Hooked(nn.Module):
    """Comes with a module hook and a parameter hook, and adds a tensor hook in every forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.features = _block(3, 8)
        self.head = nn.Linear(8, 3)
        self.features.register_forward_hook(_double)
        self.head.weight.register_hook(_clip)

    def forward(self, x: Tensor) -> Any:
        pooled = self.features(x).mean((2, 3))
        if pooled.requires_grad:
            pooled.register_hook(_reverse)
        return self.head(pooled)


def _double(module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return 2 * output


def _clip(gradient: Tensor) -> Tensor:
    return gradient.clamp(-1, 1)


def _reverse(gradient: Tensor) -> Tensor:
    return -gradient
