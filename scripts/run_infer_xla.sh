#!/bin/sh
# Predict from a run (--output_dir RUN --predict_data FILE), or --mode eval, on the xla backend.
# The arguments go to the program. common.sh says which, and lists the environment's settings.
. "$(dirname "$0")/common.sh"
infer xla "$@"
