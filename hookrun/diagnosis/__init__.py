"""Dry runs in; a verdict and a repair for each tensor out."""

from hookrun.diagnosis.diagnose import diagnose
from hookrun.diagnosis.dry import DryRuns, ModelRaised
from hookrun.diagnosis.facts import Diagnosis, DiagnosisRequest

__all__ = ["Diagnosis", "DiagnosisRequest", "DryRuns", "ModelRaised", "diagnose"]
