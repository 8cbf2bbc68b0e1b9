"""Whole weights out of ZeRO-3's shards: for a save in a running job, and from a checkpoint.

Under ZeRO-3 a parameter is an empty placeholder, and upstream saves it as such. `exchange` lets any
rank fetch whole weights, also alone, and `whole` makes state dicts of them. `state_dicts` and
`saving` put those into each way of saving, and `placeholders` refuses what is left. `export` works
on a checkpoint, with no job running.
"""
