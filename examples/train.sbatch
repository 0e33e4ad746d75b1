#!/bin/bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --requeue
# Ten minutes before the limit, the run finishes its step, saves a checkpoint, and requeues itself.
#SBATCH --signal=USR1@600

# On ROCm, MIOpen's database and kernel cache must be on each node's own disk: their locks fail on a shared home.
export MIOPEN_USER_DB_PATH=/tmp/miopen-$USER-$SLURM_JOB_ID
export MIOPEN_CUSTOM_CACHE_DIR=$MIOPEN_USER_DB_PATH
srun mkdir -p "$MIOPEN_USER_DB_PATH"

srun --kill-on-bad-exit=1 mev-wan train paper --base mi210-nodes --trainer.num_nodes "$SLURM_NNODES" \
    --cache cache/mev --out runs/paper
