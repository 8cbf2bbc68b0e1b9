"""Find the repeated blocks of a model, and compile each kind of block once.

`engine` carries out an engine's compile block. `blocks` finds the blocks, and `forward` compiles
their forwards, which leaves ZeRO's hooks outside the graphs. The other modules each keep one thing
from breaking or multiplying those graphs, and `cache` keeps them between runs.
"""
