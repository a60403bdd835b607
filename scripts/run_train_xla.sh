#!/bin/sh
# Train on the xla backend.
# The arguments go to the program. common.sh says which, and lists the environment's settings.
. "$(dirname "$0")/common.sh"
train xla "$@"
