"""Choices for speed. Each fills only what the user left open, and has a key in `tuning`.

`gather` moves ZeRO-3's gather to the edge of each block, and `reduce` is the one gradient reduce.
`sizes` chooses the buckets of both, and `gloo` carries both on CPU ranks.
"""
