# shellcheck shell=sh
# Shared by the other scripts. They work from any folder, and read these from the environment:
#
#   NPROC          ranks on this node (default: one per GPU, or 2 on the CPU)
#   PYTHON         an interpreter. If it has the dependencies it is used as it is, and nothing is
#                  installed. Otherwise .venv is made from it (default: python3).
#   ENTRY          the program to run (default: BACKEND_train.py, or else train.py)
#   SAMESTEP_LOGGERS   the default of --loggers (wandb, when training without ENTRY, -c or --task)
#   NNODES, NODE_RANK, MASTER_ADDR, MASTER_PORT    for several nodes (port: 29500)
#   MAX_RESTARTS   how often to restart the ranks after a failure (default: 0)
#   SHUTDOWN_TIMEOUT   seconds that ranks get to save after a signal (default: 1800)
set -eu
root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)

fail() {
    echo "Error: $*" >&2
    exit 1
}

# Sets $python to an interpreter that has the dependencies and, in .venv, the named extras.
set_up() {
    python=${PYTHON:-python3}
    if [ -z "${PYTHON:-}" ] && [ -x "$root/.venv/bin/python" ]; then
        python=$root/.venv/bin/python
    fi
    command -v "$python" >/dev/null || fail "there is no $python. Set PYTHON to Python 3.11 or later."
    # A project from `samestep new` begins with the interpreter that samestep was installed in.
    if [ -n "${PYTHON:-}" ] || [ ! -f "$root/constraints.txt" ]; then
        if "$python" "$root/scripts/install.py" --is-ready "$@"; then return; fi
    fi
    "$python" "$root/scripts/install.py" "$@"
    python=$root/.venv/bin/python
    export SAMESTEP_INSTALLER="$root/scripts/install.py"
}

# A GPU's driver may suit only the torch that came with its machine.
prefer_own_torch() {
    probe="import sys, torch; sys.exit(not torch.cuda.is_available())"
    if [ -z "${PYTHON:-}" ] && python3 -c "$probe" 2>/dev/null; then export PYTHON=python3; fi
}

count_gpus() {
    command -v nvidia-smi >/dev/null || { echo 0 && return; }
    "$python" -c "import torch; print(torch.cuda.device_count())"
}

launch() {
    backend=$1
    shift
    case $backend in
    deepspeed) set_up deepspeed ;;
    xla) python=${PYTHON:-python3} ;; # torch_xla needs an older torch than .venv has
    *) set_up ;;
    esac
    entry=$root/${backend}_train.py
    [ -f "$entry" ] || entry=$root/train.py
    entry=${ENTRY:-$entry}
    [ -f "$entry" ] || fail "there is no $entry."
    export SAMESTEP_BACKEND="$backend" SAMESTEP_SCRIPT="$0"
    export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"

    case " $* " in
    *" --help "* | *" -h "* | *" --mode check "* | *" --mode=check "*) exec "$python" "$entry" "$@" ;;
    esac
    if [ "$backend" = cpu ] || [ "$backend" = xla ]; then
        ranks=${NPROC:-1}
    elif [ -n "${NPROC:-}" ]; then
        ranks=$NPROC
    else
        ranks=$(count_gpus)
        [ "$ranks" -gt 0 ] || ranks=2
    fi
    case $ranks in 0* | *[!0-9]*) fail "NPROC must be a number from 1, not $ranks." ;; esac
    nodes=${NNODES:-1}
    if [ "$ranks" = 1 ] && [ "$nodes" = 1 ] && [ -z "${MAX_RESTARTS:-}" ]; then
        exec "$python" "$entry" "$@"
    fi

    cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
    export OMP_NUM_THREADS="${OMP_NUM_THREADS:-$((cores > ranks ? cores / ranks : 1))}"
    if [ "$nodes" = 1 ]; then
        # A free port, on the loopback interface only.
        if [ "$(uname)" = Linux ]; then loopback=lo; else loopback=lo0; fi
        export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-$loopback}"
        set -- --standalone --local-addr=127.0.0.1 "$entry" "$@"
    else
        if [ -z "${MASTER_ADDR:-}" ] || [ -z "${NODE_RANK:-}" ]; then
            fail "with NNODES=$nodes, set NODE_RANK, and MASTER_ADDR to the address of node 0."
        fi
        set -- --nnodes="$nodes" --node-rank="$NODE_RANK" --master-addr="$MASTER_ADDR" \
            --master-port="${MASTER_PORT:-29500}" "$entry" "$@"
    fi
    set -- --nproc-per-node="$ranks" --max-restarts="${MAX_RESTARTS:-0}" "$@"
    [ -f "$root/trainer/launch.py" ] || exec "$python" -m samestep.launch "$@"
    exec "$python" "$root/trainer/launch.py" "$@"
}

train() {
    backend=$1
    shift
    # A plain run logs to wandb. One with its own ENTRY, config or task names its own loggers.
    case " ${ENTRY:+--task} $* " in
    *" -c "* | *" --config"[\ =]* | *" --task"[\ =]* | *" --mode"[\ =][!t]*) ;;
    *) export SAMESTEP_LOGGERS="${SAMESTEP_LOGGERS-wandb}" ;;
    esac
    launch "$backend" "$@"
}

infer() {
    backend=$1
    shift
    launch "$backend" --mode predict "$@"
}
