#!/bin/sh
# Run the tests. The arguments go to pytest: -m quick takes under a minute, -m slow is the rest,
# and -m gpu runs on this machine's GPUs, with its own torch.
. "$(dirname "$0")/common.sh"
case " $* " in *" -m gpu "*) is_for_gpus=true && prefer_own_torch ;; *) is_for_gpus=false ;; esac
set_up dev deepspeed hf quantize fp8 speech tensorboard s3
unset SAMESTEP_INSTALLER
cd "$root"
"$python" -c "import hypothesis, pytest_timeout, xdist" 2>/dev/null ||
    fail "$python lacks the tests' tools. Run: $python -m pip install '.[dev,deepspeed,hf]'"
if $is_for_gpus; then
    SAMESTEP_TEST_GPUS=$(count_gpus)
    export SAMESTEP_TEST_GPUS
    # Most of a launch is CUDA's start. A case that hangs must not use up a short stay on a GPU.
    exec "$python" -m pytest -n auto --maxprocesses 8 --verbose --timeout 150 "$@"
fi
exec "$python" -m pytest -n 2 --dist loadfile "$@" # a file's tests share their launches
