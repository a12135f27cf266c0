"""Figures and pages about runs and probes."""
