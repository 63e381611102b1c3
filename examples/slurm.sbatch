#!/bin/bash
# From the repository's root, with the environment active:
#     sbatch examples/slurm.sbatch [key=value ...]
# On GPUs, start one task for each:
#     sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 examples/slurm.sbatch
# For another script:
#     sbatch --export=ALL,SCRIPT=examples/pretrain_lm.py examples/slurm.sbatch
#SBATCH --job-name=treadle
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"

# Two minutes before the time limit the tasks get SIGUSR1. They save, and requeue the job, which
# keeps its id and so continues in the same folder.
srun --kill-on-bad-exit=1 python "${SCRIPT:-examples/mnist.py}" \
    run_dir="runs/job-$SLURM_JOB_ID" distributed.requeue=true "$@"
