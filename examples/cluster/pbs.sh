#!/usr/bin/env bash
# 12 ranks on each node of a PBS job. Submit it from the folder that holds the program: qsub pbs.sh
# To pin the ranks, add the list that your site publishes, such as --cpu-bind list:1-8:9-16:17-24:...
#PBS -l select=2
#PBS -l place=scatter
#PBS -l walltime=00:05:00
#PBS -V

cd "$PBS_O_WORKDIR" || exit
colligo run --nproc-per-node 12 ./hello
