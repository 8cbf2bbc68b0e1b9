"""`memory_budget`: use spare memory for speed, a block at a time.

It has three uses: `weights` that stay gathered, `gradients` that are reduced once a step, and
`activations` that need no recompute. It is given back at each optimizer step, except for frozen
weights that fit beside the peak of a whole step.

`training_planner` runs the first micro-batches with none of these, and has `meter` measure them.
Before each later forward, `forecast` predicts its need from the sizes of its inputs, `allocation`
says what fits beside that, and the ranks take the least of their answers. They become each block's
settings. `inference_planner` does the same for calls without gradients.
"""
