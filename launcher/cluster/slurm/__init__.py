"""Slurm schedules; we read its allocation, start a step in it, or submit a job."""
