#!/bin/sh
# The Cmd of conf/mnist-job.json. Every role runs it, and the job's variables become flags.
set -eu

exec "${TFOS_PYTHON:-python3}" "$(dirname "$0")/mnist_ps.py" \
    --job_name="$TASK_ROLE" --task_index="$TASK_INDEX" \
    --ps_hosts="${HOSTLIST_PS:-}" --worker_hosts="$HOSTLIST_WORKER" \
    --data_dir="${DATA_DIR:-}" --train_dir="${TRAIN_DIR:-mnist_model}" \
    --train_steps="${TRAIN_STEPS:-3000}" --issync="${ISSYNC:-0}" "$@"
