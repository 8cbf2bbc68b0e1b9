"""Which ranks run where: this node, Slurm, MPI, ssh or Kubernetes.

`launch` picks the way in. Each way adds what its scheduler has granted to a `Layout`, and ends in
`node.run_here` on every node, which makes the `Placement` and hands it to `supervision`. The job
itself is never changed on the way.
"""
