"""Build the model under study, with its weights and its preprocessing."""

from hookrun.models.building import build_model

__all__ = ["build_model"]
