#!/bin/sh
# Train on the ddp backend.
# The arguments go to ddp_train.py, and common.sh lists the environment's settings.
. "$(dirname "$0")/common.sh"
train ddp "$@"
