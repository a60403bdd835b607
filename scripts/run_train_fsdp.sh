#!/bin/sh
# Train on the fsdp backend.
# The arguments go to fsdp_train.py, and common.sh lists the environment's settings.
. "$(dirname "$0")/common.sh"
train fsdp "$@"
