#!/bin/bash
# Trains MNIST on one ps and two workers, across as many time limits as it takes. From the
# repository's root, with tfos-app's Python on PATH:
#
#     sbatch jobs/mnist.sbatch --images mnist/tfr/train --model mnist_model
#
#SBATCH --job-name=mnist
#SBATCH --ntasks=3
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=1500
#SBATCH --time=30
#SBATCH --signal=B:USR1@90
#SBATCH --requeue
#SBATCH --open-mode=append

# In the background, because the shell runs a trap only while it waits.
python jobs/mnist_files.py --slurm --workers $((SLURM_NTASKS - 1)) --ps 1 "$@" &
driver=$!

checkpoint_and_requeue() {
    kill -TERM "$driver"
    # It may have finished just in time.
    wait "$driver" && exit
    # Slurm does not requeue a job for reaching its time limit.
    scontrol requeue "$SLURM_JOB_ID"
}
trap checkpoint_and_requeue USR1
wait "$driver"
