#!/bin/sh
#SBATCH --job-name=meshgate-example
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=10

# Usage: sbatch slurm.sbatch COMMAND...
# Export MESHGATE_COORDINATOR, MESHGATE_TLS_CA and MESHGATE_TOKEN_FILE first. Every node needs
# those two files, and meshgate on its PATH.
set -eu
: "${MESHGATE_COORDINATOR:?export it as HOST:PORT before sbatch}"
ranks_per_node=${SLURM_GPUS_ON_NODE:-2}

# Slurm starts one agent a node, and the agent starts the ranks. A failed rank is restarted by
# the agents; once one of them gives up, the rest should not hold the allocation.
exec srun --kill-on-bad-exit=1 meshgate run \
    --job "slurm-$SLURM_JOB_ID" \
    --topology "dp=$((SLURM_JOB_NUM_NODES * ranks_per_node))" \
    --nproc-per-node "$ranks_per_node" \
    --max-restarts 3 \
    -- "$@"
