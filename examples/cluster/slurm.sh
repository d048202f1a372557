#!/usr/bin/env bash
# 4 ranks on each node of a Slurm job, in two ways. Submit it from the folder that holds the program: sbatch slurm.sh
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=5
set -e

srun ./hello

# This way also sets torchrun's variables, and names the rank that fails first.
colligo run --nproc-per-node 4 ./hello
