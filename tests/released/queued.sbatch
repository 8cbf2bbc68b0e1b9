#!/bin/sh
#SBATCH --job-name=show
#SBATCH --output=slurm-%j.out
#SBATCH --ntasks-per-node=1
#SBATCH --nodes=1
#SBATCH --no-requeue
#SBATCH --time=10:00

# The config as it was at submission: later changes to its file do not count.
exec @PYTHON@ @PACKAGE@/boot.py cluster.slurm.batch <<'END_OF_JOB'
{"format": 1, "script": "show.py", "arguments": ["--name", "a b"], "is_module": false, "env": ["GREETING"], "plan": [
  {"key": ["launch", "nproc_per_node"], "value": 1, "source": "queued.yaml:1", "forced": false, "fallback": false},
  {"key": ["slurm", "time"], "value": "10:00", "source": "queued.yaml:2", "forced": false, "fallback": false}
]}
END_OF_JOB
