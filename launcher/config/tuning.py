"""The `tuning` section: each thing we do for speed, so that each can be turned off."""

from pydantic import BaseModel, ConfigDict, Field


class Tuning(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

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
    skip_kv_cache: bool = Field(
        True,
        description="Build no key-value cache in a call that has `labels` and asks for no cache.",
    )
