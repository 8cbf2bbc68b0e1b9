"""The script's optimizer stays its own, and gives plain torch's updates under ZeRO.

ZeRO puts flat shards in place of an optimizer's weights, so it is given one of the `twins`. The
optimizer's exact class says how `update` steps it (`kinds`): on ZeRO's flat shards, or on `runs` of
them; on whole weights at their `owners`; or by its own `step` on `masters` that are `sharded`
tensors, which is exact for any. Its state is such tensors too. `files` keeps what DeepSpeed's
checkpoints lack.
"""
