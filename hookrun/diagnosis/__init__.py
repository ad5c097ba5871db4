"""Dry runs in; a verdict and a repair for each layer out."""

from hookrun.diagnosis.diagnose import diagnose
from hookrun.diagnosis.dry import DryRuns
from hookrun.diagnosis.question import Diagnosis, Question

__all__ = ["Diagnosis", "DryRuns", "Question", "diagnose"]
