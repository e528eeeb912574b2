#!/bin/bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=00:20:00

# srun starts one rank for each GPU. The ranks find each other through the job's first host.
export RUN_LOG_DIR=$PWD/bench-$SLURM_JOB_ID
srun --kill-on-bad-exit shoal bench pairs --backend nccl -b 64M
srun --kill-on-bad-exit shoal bench sweep --backend nccl -b 8 -e 4G -d bfloat16 \
  --collective all_reduce,all_gather,reduce_scatter,all_to_all --html "$RUN_LOG_DIR/sweep.html"
