"""Load, save and resume a sharded model.

Loading: `loading`, `own_part` and `early`.
Saving a model: `whole` makes state dicts, for `state_dicts`, `saving`, `pretrained` and `adapters`.
`placeholders` refuses what is left.
Checkpoints: `atomic` and `state_folder` make them whole or absent, `fit` and `resharding` load
them, and `preemption` and `progress` resume a Trainer.
`export` works on a checkpoint, with no job running.
"""
