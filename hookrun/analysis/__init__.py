"""From a results file to a finding: comparisons, probes, figures and tables. Nothing here imports torch."""
