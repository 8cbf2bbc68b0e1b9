"""A file as people type and save it means what the clean one does, or its fault is named."""

import codecs
import subprocess
import sys

import pytest

from launcher.config import limits
from launcher.config.load import load_plan
from launcher.errors import Refusal
from tests.support import ROOT

MEANING = {"deepspeed": {"zero_optimization": {"stage": 3, "reduce_bucket_size": 500_000_000}}}
YAML = "# café\ndeepspeed:\n  zero_optimization:\n    stage: 3\n    reduce_bucket_size: 5e8\n"
JSON = '{\n  "zero_optimization": {\n    "stage": 3,\n    "reduce_bucket_size": 5e8\n  }\n}\n'


@pytest.mark.parametrize("text", [YAML, JSON])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-32"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("5e8", "5E8").encode(),
        lambda text: text.replace("5e8", "5.0e+8").encode(),
        lambda text: text.replace("5e8", '"5e8"').encode(),
        lambda text: text.replace("5e8", "500_000_000").encode(),
        lambda text: text.replace(": 3", ': "3"').encode(),
        lambda text: text.replace("  ", "\xa0 ").encode(),
    ],
)
def test_ways_of_saving(files, text, save):
    values = files.values(save(text), name="mes réglages/config.txt")
    assert values == MEANING
    assert type(values["deepspeed"]["zero_optimization"]["reduce_bucket_size"]) is int


@pytest.mark.parametrize(
    "text",
    [
        "// mine\n" + JSON.replace("3,", "3, // sharded\n /* a\n b */ # more"),
        JSON.replace("5e8", "5e8,").replace("  }", "  },"),
        JSON.replace("3,", "3"),
        JSON.replace("  ", "\t"),
        JSON.replace('"', "'"),
        JSON.replace('"', ""),
        "".join(JSON.split()),
        "{deepspeed: {zero_optimization: {stage: 3, reduce_bucket_size: 5e8}}}",
        "---\n" + YAML + "dynamo:\nlaunch: {}\nslurm:\n---\n",
        YAML + "  fp16:\n  optimizer: {}\n",
        "deepspeed:\n  zero_optimization:\n    <<: [{stage: 2}, {reduce_bucket_size: 5e8}]\n"
        "    stage: 3",
    ],
)
def test_ways_of_typing(files, text):
    assert files.values(text) == MEANING


def test_anchors_may_be_kept_under_a_key_of_their_own(files):
    values = files.values("""
        base: &offload {device: cpu, pin_memory: yes}
        deepspeed:
          zero_optimization:
            offload_param: *offload
            offload_optimizer: {<<: *offload, pin_memory: no}
    """)
    assert values["deepspeed"]["zero_optimization"] == {
        "offload_param": {"device": "cpu", "pin_memory": True},
        "offload_optimizer": {"device": "cpu", "pin_memory": False},
    }
    assert list(values) == ["deepspeed"]


def test_text_stays_as_typed(files):
    values = files.values("""
        launch: {run_dir: 007, env: {A: 1.10, B: no, C: 010, D: auto, E: }}
        slurm: {time: 10:00:00, account: 0123, nodes: 2, exclusive: true}
        deepspeed: {tensorboard: {job_name: 2024, output_path: "s3://a/b#c"}}
    """)
    assert values["launch"] == {
        "run_dir": "007",
        "env": {"A": "1.10", "B": "no", "C": "010", "D": "auto", "E": ""},
    }
    assert values["slurm"] == {"time": "10:00:00", "account": "0123", "nodes": 2, "exclusive": True}
    assert values["deepspeed"]["tensorboard"] == {"job_name": "2024", "output_path": "s3://a/b#c"}


@pytest.mark.parametrize("text", [JSON, JSON.replace("3,", "3"), "/* a\n*/" + JSON[:1] + JSON[2:]])
def test_json_values_know_their_lines(files, text):
    settings = files.plan(text, name="ds.json").settings
    assert [setting.source for setting in settings.values()] == ["ds.json:3", "ds.json:4"]


@pytest.mark.parametrize(
    ("text", "place", "cause"),
    [
        ("", "job.yaml:", "empty"),
        ("# only this\n", "job.yaml:", "empty"),
        ("- a\n", "job.yaml:1", "not a list"),
        ("dynamo:\n\tbackend: eager\n", "job.yaml:2", "tab"),
        ("dynamo:\n  backend: eager\n  backend: no\n", "job.yaml:3", '"eager" on line 2'),
        ('{"bf16": {},\n"bf16": {}}', "job.yaml:2", "twice"),
        ('{\n"bf16": {}\n"bf16": {}\n}', "job.yaml:3", "twice"),
        ("dynamo:\n  backend: [eager\nlaunch: {}\n", "job.yaml:2", "Close the bracket"),
        ("dynamo:\n  backend: eager\n mode: default\n", "job.yaml:3", "indentation"),
        ("dynamo: {}\n---\nlaunch: {}\n", "job.yaml:3", "second document"),
        ("dynamo: *nothing\n", "job.yaml:1", "&nothing"),
        ("dynamo: &a {options: *a}\n", "job.yaml:1", "&a"),
        ('{\n"bf16": {"enabled": true}\n', "job.yaml:2", "ends too early"),
        ('{\n"train_batch_size": ,\n"bf16": {}}', "job.yaml:2", "not valid JSON"),
        ('{\n"train_batch_size": 1 "bf16": {}\n}', "job.yaml:2", "not valid JSON"),
        ('{\n"train_batch_size": {{ size }}\n}', "job.yaml:2", "unfilled template"),
        ('{\n"train_batch_size": ${SIZE}\n}', "job.yaml:2", "unfilled template"),
        ('{\n"train_batch_size": $SIZE\n}', "job.yaml:2", "unfilled template"),
        (b"\x80\x02}q\x00(X", "job.yaml:1", "not a text file"),
    ],
)
def test_malformed_files(files, text, place, cause):
    problem = files.problem(text)
    assert problem.startswith(place)
    assert cause in problem


def test_a_directory_and_a_missing_file(files, tmp_path):
    files.write("", "configs/z3.yaml")
    with pytest.raises(Refusal, match="configs: this is a directory"):
        load_plan("configs")
    with pytest.raises(Refusal, match=r"no such config file\. Did you mean configs/z3\.yaml"):
        load_plan("configs/z3.yml")


def test_tags_build_no_objects(files, tmp_path):
    problem = files.problem("dynamo: !!python/object/apply:os.mkdir [made]")
    assert "tag" in problem
    assert not (tmp_path / "made").exists()


def test_files_past_the_limits_are_refused_under_a_memory_cap(files):
    def unfolding(first, pattern):
        steps = (f"a{n}: &a{n} " + pattern.replace("@", f"*a{n - 1}") for n in range(1, 25))
        return "\n".join([f"a0: &a0 {first}", *steps])

    texts = [
        "#" * (limits.MAX_BYTES + 1),
        "a: " + "[" * 100_000,
        '{"a":' * 100_000,
        '{\n"a": 1\n"b": ' + "[" * 100_000,
        "a: [" + "1," * 400_000 + "]",
        '{\n"a": 1\n"b": [' + "1\n" * 400_000 + "]}",
        unfolding("x", "[@, @, @, @, @]"),
        unfolding("{k: 1}", "{<<: [@, @, @, @, @]}"),
        "a: &a " + "x" * 500_000 + "\nb: [" + "*a, " * 5000 + "]",
    ]
    names = [str(files.write(text, f"{n}.yaml")) for n, text in enumerate(texts)]
    program = f"""
import resource, sys
sys.path.insert(0, {str(ROOT)!r})
resource.setrlimit(resource.RLIMIT_AS, (300 * 2**20, 300 * 2**20))
from launcher.cli import main
print([main(["explain", "--config", name]) for name in sys.argv[1:]])
"""
    command = [sys.executable, "-c", program, *names, "/dev/zero"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == str([2] * (len(names) + 1)), done.stderr
    assert [line for line in done.stderr.splitlines() if "limit of" not in line] == []


def test_a_stray_byte_in_a_utf_8_file_is_named(files):
    text = "deepspeed: {wandb: {project: café}}\n".encode() + b"# na\xefve\n"
    assert files.problem(text).startswith("job.yaml:2: the byte 0xef is not UTF-8.")


def test_a_file_that_is_all_windows_1252_is_read_and_a_line_says_so(files):
    plan = files.plan("deepspeed: {wandb: {project: café}}".encode("cp1252"))
    assert plan.config.deepspeed == {"wandb": {"project": "café"}}
    assert plan.notes == (
        "job.yaml:1: the byte 0xe9 is not UTF-8, so the file is read as Windows-1252.",
    )
