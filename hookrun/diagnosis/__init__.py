"""Dry runs in; a verdict and a repair for each layer out."""

from hookrun.diagnosis.diagnose import Diagnosis, Question, diagnose
from hookrun.diagnosis.dry import DryRuns

__all__ = ["Diagnosis", "DryRuns", "Question", "diagnose"]
