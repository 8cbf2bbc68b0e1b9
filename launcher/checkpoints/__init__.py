"""Load, save and resume a sharded model.

Loading: `loading`, `own_part`, `early` and `quantized`.
Saving a model: `whole` makes state dicts, for `state_dicts`, `saving`, `pretrained` and `adapters`.
`placeholders` refuses what is left. `pickling` takes our state off a model that is copied.
Checkpoints: `atomic` and `state_folder` make them whole or absent, `fit` and `resharding` load
them, and `preemption` and `progress` resume a Trainer.
`export` works on a checkpoint, with no job running.
"""
