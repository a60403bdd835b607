#!/bin/sh
# Predict from a run (--output_dir RUN --predict_data FILE), or --mode eval, on the fsdp backend.
# The arguments go to fsdp_train.py, and common.sh lists the environment's settings.
. "$(dirname "$0")/common.sh"
infer fsdp "$@"
