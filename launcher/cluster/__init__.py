"""Job -> processes: this node, Slurm, ssh; signals and clean-up."""
