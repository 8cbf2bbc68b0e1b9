"""Our own keys, with their types and defaults. The JSON Schema and the reference come from here."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field, TypeAdapter

# What accelerate's plugin and torch.compile take. They are listed so that a misspelt one is refused
# without importing torch; tests hold both lists to the installed releases.
Backend = Literal[
    "no", "inductor", "eager", "aot_eager", "cudagraphs", "aot_ts_nvfuser", "nvprims_nvfuser",
    "ofi", "fx2trt", "onnxrt", "tensorrt", "aot_torchxla_trace_once", "torchxla_trace_once",
    "tvm", "hpu_backend", "neuron", "ipex",
]  # fmt: skip
Mode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite"]

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Index = Annotated[int, Field(ge=0, le=1_000_000)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
Path = Annotated[str, Field(min_length=1)]
Streams = Annotated[
    str, Field(pattern=r"^([0-3]|\d{1,6}:[0-3](,\d{1,6}:[0-3])*)$", examples=["3", "0:1,1:3"])
]
NUMBERS = r"^\d{1,5}(-\d{1,5})?(,\d{1,5}(-\d{1,5})?)*$"


def size_in_bytes(text: str) -> int:
    return TypeAdapter(ByteSize).validate_python(text)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Dynamo(Section):
    backend: Backend | None = Field(
        None, description="The torch.compile backend. `no`, or none set anywhere, is compile off."
    )
    mode: Mode | None = Field(None, description="Inductor's preset. Not together with `options`.")
    fullgraph: bool | None = Field(None, description="Make a graph break an error.")
    dynamic: bool | None = Field(
        None, description="Trace with dynamic shapes. Unset: once a shape has changed."
    )
    options: dict[str, Any] | None = Field(
        None, description="Options for the backend, such as `{max_autotune: true}`."
    )
    disable: bool | None = Field(None, description="Turn compile off and keep the other keys.")
    use_regional_compilation: bool | None = Field(
        None, description="Unset or true: compile each repeated block. False: the whole model."
    )


class Tuning(Section):
    blocks: bool = Field(
        True,
        description="Gather and release ZeRO-3 weights a block at a time. Off, DeepSpeed hooks "
        "every module, and each hook breaks the graph.",
    )
    buckets: bool = Field(
        True, description="Derive unset bucket and prefetch sizes from the size of a block."
    )
    optimizer: bool = Field(
        True,
        description="Use torch's fused kernel for an Adam or AdamW that names no implementation, "
        "and step on ZeRO-3's gradients in place.",
    )
    loss: bool = Field(
        True,
        description="With Inductor, also compile the loss of a transformers language model that "
        "has a large vocabulary.",
    )
    head: bool = Field(
        True,
        description="With a `memory_budget`, run a large language-model head and its loss in "
        "chunks, on labelled tokens only.",
    )
    collectives: bool = Field(
        True,
        description="Pack each bucket of gradients in one call. On CPU ranks, send shards straight "
        "to their place, reduce while the backward goes on, and skip the build of DeepSpeed's "
        "shared-memory op.",
    )
    allocator: bool = Field(
        True, description="On CPU ranks, keep freed memory for the next step, as on a GPU."
    )
    instruction_sets: bool = Field(
        True,
        description="On CPU ranks, stop Inductor's trial builds at the best instruction set that "
        "works.",
    )
    frozen_layers: bool = Field(
        True,
        description="With checkpointing, leave the frozen layers below the first trainable one out "
        "of the backward.",
    )
    skip_padding: bool = Field(
        True,
        description="Leave a batch's padding out of linear layers, MLPs and experts, once a "
        "backward has shown that nothing reads it.",
    )
    skip_kv_cache: bool = Field(
        True,
        description="Build no key-value cache in a training call with `labels` that asks for none.",
    )


class Launch(Section):
    nproc_per_node: Count | Auto = Field(
        "auto", description="Ranks on each node. `auto`: the visible GPUs, or two CPU ranks."
    )
    num_processes: Count | None = Field(
        None, description="The ranks of all nodes together, where the nodes are not yet known."
    )
    nnodes: Count | Auto = Field(
        "auto", description="Nodes. `auto`: the scheduler's allocation or the hostfile, else 1."
    )
    node_rank: Index | Auto = Field(
        "auto", description="This node's number from 0, when each node is started by hand."
    )
    rdzv_endpoint: str | None = Field(None, description="`HOST:PORT` where node 0 listens.")
    rdzv_backend: Literal["static", "c10d"] = Field(
        "static", description="With `c10d`, nodes that say rank 0 or none are given their ranks."
    )
    rdzv_id: str | None = Field(None, description="The job's name. With `c10d`, nodes compare it.")
    hostfile: Path | None = Field(
        None, description="A file of `host slots=N` lines. The job starts on each host over ssh."
    )
    include: str | None = Field(None, description="Only these hosts and slots, as in `a@b:0,2`.")
    exclude: str | None = Field(None, description="All hosts and slots but these.")
    ssh: bool = Field(True, description="False: each host of the hostfile is started by hand.")
    ssh_port: Annotated[int, Field(ge=1, le=65535)] | None = Field(
        None, description="Unset: as your ssh config says."
    )
    bind_cores: bool = Field(False, description="Bind each rank to cores of its own.")
    core_list: Annotated[str, Field(pattern=NUMBERS, examples=["0-15,32-47"])] | None = Field(
        None, description="The cores to share out, as in `0-15,32-47`. Unset: all."
    )
    use_deepspeed: bool = Field(
        True,
        description="Give DeepSpeed to an Accelerator or Trainer that asks for none. Without "
        "`--config` it is false, unless a flag sets a DeepSpeed key or a compile backend.",
    )
    run_dir: Path | None = Field(
        None, description="Where logs and records go. Unset: a new folder in `./mylaunch-runs`."
    )
    log_dir: Path | None = Field(None, description="Where that new folder is made instead.")
    redirects: Streams = Field(
        "0",
        description="Streams that go only to the logs: 1 is stdout, 2 stderr and 3 both. By local "
        "rank: `0:1,1:3`.",
    )
    tee: Streams = Field("0", description="Streams whose lines start with the role and local rank.")
    role: str = Field("default", description="That role, and the ranks' `ROLE_NAME`.")
    shown_ranks: Annotated[str, Field(pattern=r"^(\d{1,6}(,\d{1,6})*)?$", examples=["0,1"])] = (
        Field("", description="The local ranks that reach the console, as in `0,1`. Empty: all.")
    )
    local_rank_argument: bool | None = Field(
        None,
        description="Pass `--local_rank=N` to the script, as the `deepspeed` command does. Unset: "
        "an argparse parser that declares it gets the value.",
    )
    max_restarts: Index = Field(0, description="How often the ranks restart after a failure.")
    max_requeues: Index = Field(
        0, description="How often Slurm requeues the job at its time limit or on pre-emption."
    )
    timeout: Seconds = Field(1800, description="Seconds that ranks wait for one that does no work.")
    hard_timeout: Seconds = Field(
        14400, description="Seconds that ranks wait for one that seems to work, as on a stuck GPU."
    )
    join_timeout: Seconds = Field(
        600, description="Seconds that nodes wait for one another at the start."
    )
    grace: float = Field(120, ge=0, le=1e9, description="Seconds from a stop signal to the kill.")
    env: dict[str, str] = Field({}, description="Environment variables for every rank.")


class Container(Section):
    image: Path | None = Field(None, description="The image that each Slurm task runs in.")
    runtime: Literal["pyxis", "apptainer", "singularity"] = Field(
        "pyxis", description="What runs it."
    )
    mounts: list[str] = Field([], description="More folders to mount, as `SOURCE:TARGET`.")
    python: Path = Field("python3", description="The Python inside the image.")


class Config(Section):
    dynamo: Dynamo = Field(
        default_factory=Dynamo.model_construct,
        description="The fields of accelerate's TorchDynamoPlugin.",
    )
    compiled_autograd: bool = Field(False, description="Compile the backward pass as a whole too.")
    compile_cache: Path | None = Field(
        None, description="Folder for compiled code. Unset: `~/.cache/mylaunch/inductor`."
    )
    eager_blocks: list[str] = Field([], description="Class names of blocks to leave uncompiled.")
    optional_modules: list[str] = Field(
        [], description="Paths of modules that some ranks skip, or call more often than others."
    )
    memory_budget: str | None = Field(
        None,
        description="The most memory that a rank may use, such as `60GiB`, or `auto` for 90% of "
        "what it could have. What is spare is spent on speed. Unset or `no`: none is.",
    )
    optimizer_step: Literal["auto", "script", "backward"] = Field(
        "auto",
        description="Where an accelerate script takes its step: at its own `optimizer.step()`, or "
        "in `accelerator.backward`. `auto`: the first, and a script without that call is stopped.",
    )
    allow_new_global_batch: bool = Field(
        False,
        description="Resume on another number of ranks although that changes the global batch.",
    )
    mixed_precision: Literal["auto", "no", "bf16", "fp16"] = Field(
        "auto", description="`auto` leaves it to the DeepSpeed config and the script."
    )
    deepspeed: dict[str, Any] = Field({}, description="A DeepSpeed config, inline or as a path.")
    tuning: Tuning = Field(
        default_factory=Tuning.model_construct,
        description="What is done for speed. `false` turns it all off.",
    )
    launch: Launch = Field(
        default_factory=Launch.model_construct, description="Processes, nodes and time-outs."
    )
    slurm: dict[str, Any] = Field(
        {}, description="sbatch options by their long names, for `mylaunch submit`."
    )
    setup: list[str] = Field(
        [], description="Lines of bash that a submitted job runs first, such as `module load cuda`."
    )
    container: Container = Field(
        default_factory=Container.model_construct,
        description="A container for the steps that mylaunch starts under Slurm.",
    )
