"""Tensors that ZeRO has spread over the ranks, and that act as whole ones.

`views` runs any operation on whole copies, and writes changes back. `weight_access` and
`gradient_access` lead a script's operations there; `guard` says when a parameter does so, and
`gradient_store` keeps a step's gradients. An optimizer works on `sharded` tensors, which need no
whole copy for element-wise work.

`quorum` moves a tensor in a collective if all ranks come (`rank_rendezvous`), and else through
`shard_server`. `shard_writes` stores a write at stage 3, and `replicas` below it.
"""
