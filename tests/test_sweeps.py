"""A part of `make test-architectures` and `make test-peft`: the cases that have shown a fault."""

import json

import pytest

from tests.support import ROOT, mylaunch

pytestmark = pytest.mark.long
CASES = {
    "architectures": [
        "wav2vec2",
        "bert",
        "llava",
        "decision_transformer",
        "bit",
        "hubert",
        "d_fine",
    ],
    "adapters": [
        *("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "TRAINABLE_TOKENS"),
        "LORA, on the embeddings",
    ],
}


@pytest.mark.parametrize("sweep", CASES)
def test_it_is_as_in_plain_torch(sweep, tmp_path):
    config = ["--config", ROOT / "scripts/sweep/config.yaml", "--log_dir", tmp_path]
    command = ["-m", "scripts.sweep", "--results", tmp_path, sweep, *CASES[sweep]]
    done = mylaunch(*config, *command, cwd=ROOT)
    lines = map(json.loads, (tmp_path / f"{sweep}.jsonl").read_text().splitlines())
    found = {line["case"]: (line["outcome"], line["message"]) for line in lines}
    only_loaded = {"decision_transformer", "d_fine"}
    expected = {name: ("passed", "without a step" * (name in only_loaded)) for name in CASES[sweep]}
    assert found == expected, done.stdout
