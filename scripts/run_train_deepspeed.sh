#!/bin/sh
# Train on the deepspeed backend.
# The arguments go to deepspeed_train.py, and common.sh lists the environment's settings.
. "$(dirname "$0")/common.sh"
train deepspeed "$@"
