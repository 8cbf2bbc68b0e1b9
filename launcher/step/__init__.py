"""An engine's step: its forward, backward, clipping and update.

`step.Step` owns it, and calls each feature in its turn. `engine_hooks`, `accelerate_hooks`,
`checkpoint_hooks` and `scripts_optimizer` lead the libraries' calls there. `timing` knows when a
step is due, `clipping` whose limit holds, and `optimizers` how each optimizer runs. `inference`
serves calls without gradients, and `memory` says who has the budget.
"""
