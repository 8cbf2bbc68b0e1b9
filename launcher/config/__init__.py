"""Files, the environment and flags become one checked, frozen Plan that knows each value's source.

`load` is the way through. `reading` turns bytes into settings, `accelerate` and `deepspeed` put
those two kinds of file into our keys, and `own_keys` holds ours to the `schema`. `settings` has the
one rule by which two sources combine. Nothing here imports torch.
"""
