#!/bin/bash
#PBS -l select=2
#PBS -l walltime=00:20:00

# For PALS or MPICH. With Open MPI, write `--map-by ppr:12:node -x RUN_LOG_DIR` for `-ppn 12`.
cd "$PBS_O_WORKDIR" || exit
per_node=12
export WORLD_SIZE=$((per_node * $(sort -u "$PBS_NODEFILE" | wc -l)))
export RUN_LOG_DIR=$PWD/bench-$PBS_JOBID
mpiexec -n "$WORLD_SIZE" -ppn "$per_node" shoal bench config config.yaml --html "$RUN_LOG_DIR/report.html"
