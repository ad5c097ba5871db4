"""Record activations, gradients and attributions from PyTorch models, with no silent hook."""

__version__ = "0.1.0"
