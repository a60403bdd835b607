#!/bin/sh
#SBATCH --job-name=samestep
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Train on any backend. Five minutes before the time limit, it saves and requeues itself.
# From the project's folder, after one run there has made .venv:
#
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=64 --time=4:00:00 \
#       scripts/train.sbatch fsdp -c configs/gsm8k.yaml
set -u
script=scripts/run_train_${1:-}.sh
if [ ! -f "$script" ]; then
    echo "Error: submit from the project's folder, with cpu, ddp, fsdp or deepspeed first." >&2
    exit 1
fi
shift

export NNODES="$SLURM_JOB_NUM_NODES" MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# A node's one task starts all its ranks, so it needs all the job's cores there. SLURM lists them
# as 72(x2),36, and srun takes one number for all nodes.
cores=$(echo "${SLURM_JOB_CPUS_PER_NODE:-${SLURM_CPUS_ON_NODE:-1}}" | tr , '\n' | sort -n | head -n 1)
export MASTER_ADDR SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-${cores%%(*}}"
if [ -z "${SLURM_CPUS_PER_TASK:-}" ] && [ "$SRUN_CPUS_PER_TASK" -le 2 ]; then
    echo "Warning: all ranks of a node share $SRUN_CPUS_PER_TASK CPU(s)." \
        "Submit with --cpus-per-task or --exclusive." >&2
fi

# A later --output_dir among the arguments wins. SLURM_NODEID is each node's own.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=0 sh -c 'NODE_RANK=$SLURM_NODEID exec sh "$@"' sh \
    "$script" --output_dir "runs/slurm-$SLURM_JOB_ID" "$@" &
step=$!

out_of_time=false
trap 'out_of_time=true; kill -USR1 "$step"' USR1
trap : TERM # scancel and preemption signal the ranks themselves; wait while they save

# A trap ends `wait` early, so wait until the step is really gone.
while :; do
    wait "$step"
    status=$?
    kill -0 "$step" 2>/dev/null || break
done
if $out_of_time && [ "$status" -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
