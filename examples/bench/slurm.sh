#!/bin/bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=00:20:00

# One rank for each GPU. They meet on the job's first host.
export RUN_LOG_DIR=$PWD/bench-$SLURM_JOB_ID
srun --kill-on-bad-exit shoal bench --backend nccl --pairs -b 64M
srun --kill-on-bad-exit shoal bench --backend nccl -b 8 -e 4G -d bfloat16 \
  --collective all_reduce,all_gather,reduce_scatter,all_to_all --html "$RUN_LOG_DIR/sweep.html"
