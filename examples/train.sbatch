#!/bin/bash
# Trains over as many time limits as the run needs:
#   sbatch examples/train.sbatch wmt14_base parallel.fsdp=8 --out /shared/runs/base
#
#SBATCH --job-name=transformer
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the limit, the tasks get SIGTERM and this script does not.
# Allow time for one validation and two saves.
#SBATCH --signal=TERM@300

srun transformer train "$@"
status=$?

# 143 says that SIGTERM stopped the run. The same command resumes it.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
