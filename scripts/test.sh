#!/bin/sh
# Run the tests. The arguments go to pytest: -m quick takes under a minute, -m slow is the rest.
. "$(dirname "$0")/common.sh"
set_up dev deepspeed hf tensorboard
unset SAMESTEP_INSTALLER
cd "$root"
exec "$python" -m pytest -n 2 --dist loadfile "$@" # a file's tests share their launches
