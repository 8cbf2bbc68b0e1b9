import textwrap
from pathlib import Path

import pytest

from launcher.config.load import load_plan
from launcher.config.settings import nest
from launcher.errors import Refusal


class Files:
    """Writes a config into the working directory, and loads it with no environment."""

    def write(self, content, name="job.yaml"):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        data = (
            textwrap.dedent(content).lstrip("\n").encode() if isinstance(content, str) else content
        )
        path.write_bytes(data)
        return path

    def plan(self, content, *overrides, name="job.yaml", flags=(), environ=None):
        return load_plan(self.write(content, name), overrides, flags, environ or {})

    def values(self, *arguments, **options):
        return nest(self.plan(*arguments, **options).settings)

    def problems(self, *arguments, **options):
        with pytest.raises(Refusal) as refusal:
            self.plan(*arguments, **options)
        return refusal.value.problems

    def problem(self, *arguments, **options):
        (only,) = self.problems(*arguments, **options)
        return only


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Files()
