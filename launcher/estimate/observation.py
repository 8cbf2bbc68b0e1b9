"""What the front process asks of the rank, and what the rank has seen."""

from enum import IntEnum

from pydantic import BaseModel

from ..runs.records import Spent

OBSERVATION_FILE, ACTIVITY_FILE = "observation.json", "activity"


class Part(IntEnum):
    WEIGHTS = 0
    GRADIENTS = 1
    OPTIMIZER = 2
    ACTIVATIONS = 3
    LOGITS = 4
    BUFFERS = 5


class Request(BaseModel):
    # The one folder that the rank writes in.
    folder: str
    host_bytes: int
    # For a script that has no flag for it.
    turn_checkpointing_on: bool = False


class Peaks(BaseModel):
    allocated: int = 0
    reserved: int = 0
    host: int = 0


class Work(BaseModel):
    flops: float = 0
    fp32_flops: float = 0
    # The whole size of each collective, and the bytes between the host and the GPU.
    sent: float = 0
    copied: float = 0


class Flag(BaseModel):
    """One that the script's argument parser declares."""

    takes_a_value: bool
    number: int | None = None


class Failure(BaseModel):
    text: str
    place: str
    # The script is sound, and an estimate cannot size it.
    is_ours: bool = False


class Observation(BaseModel):
    moments: dict[str, Peaks] = {}
    # The bytes of each `Part` at the allocated peak.
    parts: list[int] = []
    # How often the allocator had to empty its cache, and how often that did not help.
    retries: int = 0
    ooms: int = 0
    expands_segments: bool = False
    process_bytes: int = 0

    has_engine: bool = False
    steps: int = 0
    planned_steps: int | None = None
    step_work: Work = Work()
    stage: int = 0
    offloads: list[str] = []
    is_bf16: bool = False
    accumulation: int = 1
    # The ranks that share each sequence, and the model's attention as transformers names it.
    sequence_group: int = 1
    attention: str | None = None
    can_checkpoint: bool = False
    is_checkpointing: bool = False
    model_bytes: int = 0
    trained_weights: int = 0
    checkpoint_bytes: int = 0
    flags: dict[str, Flag] = {}

    # The largest batch of a training forward: its rows, and the rest of its shape.
    batch: list[int] = []
    samples: int = 0
    samples_seen: int = 0

    compiled: list[str] = []
    graphs: int = 0
    breaks: int = 0
    warnings: list[str] = []
    wants_inductor: bool = False
    budget_limit: int = 0
    kept: list[Spent] = []

    assumptions: list[str] = []
    # What takes memory that is not in the figures.
    unsized: list[str] = []
    failure: Failure | None = None
