"""Whole weights out of ZeRO shards: for a save in a running job, and from a checkpoint."""
