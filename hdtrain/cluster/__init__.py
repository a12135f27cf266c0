"""Slurm jobs, and requests to stop."""
