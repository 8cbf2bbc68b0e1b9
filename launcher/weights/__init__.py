"""Whole weights out of ZeRO-3's shards: to read, write or save them, and from a checkpoint.

Under ZeRO-3 a parameter is an empty placeholder, and upstream saves it as such. `exchange` lets any
rank fetch whole weights, also alone, and `whole` makes state dicts of them. `state_dicts` and
`saving` put those into each way of saving, and `placeholders` refuses what is left. `export` works
on a checkpoint, with no job running.

`guard` and `access` make a placeholder act as the whole weight for a script. `quorum` moves that
weight between the ranks, and `shards` stores a write. `write_log` finds the writes to weights that
were whole anyway, which `replicas` needs below stage 3.
"""
