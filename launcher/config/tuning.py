"""The `tuning` section: each thing we do for speed, so that each can be turned off."""

from pydantic import BaseModel, ConfigDict, Field


class Tuning(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    blocks: bool = Field(True, description="Gather and release ZeRO-3 weights a block at a time.")
