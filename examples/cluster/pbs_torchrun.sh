#!/usr/bin/env bash
# A torchrun on each node of a PBS job, started by pbsdsh. Submit it from examples/torch: qsub ../cluster/pbs_torchrun.sh
#PBS -l select=2:mpiprocs=1
#PBS -l place=scatter
#PBS -l walltime=00:10:00
#PBS -V

# pbsdsh starts a task for each line of the node file, and passes on neither this script's folder nor its variables.
# It also exits with 0 whatever they do, so look for "exit status" in the job's output.
pbsdsh -- /usr/bin/env --chdir="$PBS_O_WORKDIR" PATH="$PATH" \
  torchrun --nnodes="$(wc -l <"$PBS_NODEFILE")" --nproc-per-node=2 \
  --rdzv-backend=c10d --rdzv-endpoint="$(head -n 1 "$PBS_NODEFILE"):29400" --rdzv-id="$PBS_JOBID" \
  all_gather_check.py
