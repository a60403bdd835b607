#!/bin/sh
# Train on the cpu backend.
# The arguments go to cpu_train.py, and common.sh lists the environment's settings.
. "$(dirname "$0")/common.sh"
train cpu "$@"
