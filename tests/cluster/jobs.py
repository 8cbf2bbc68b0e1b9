"""Jobs made without a file or a process."""

from dataclasses import replace

from launcher.config.plan import Job, Plan
from launcher.config.settings import Setting, flatten


def make_job(config=None, **flags):
    """`config` is as if from job.yaml; `flags` are forced `launch` keys."""
    settings = flatten(config or {}, "job.yaml")
    settings |= {("launch", key): Setting(value, "flag", True) for key, value in flags.items()}
    return Job(Plan(settings), "train.py")


def with_arguments(job, *arguments):
    return replace(job, arguments=arguments)
