"""Ranks that take different paths through a model, and calls that ZeRO's hooks would miss.

ZeRO needs all ranks to gather and reduce the same weights in the same order. `anchors` makes that
so for any path inside a block, and `optional` for the modules that the user names. `check` compares
what the ranks really did, and `suspects` names the modules if they differ. `calls` and `borrowed`
widen the hooks to other kinds of arguments, outputs and calls.
"""
