#!/bin/sh
# Serve an export over HTTP, to this machine only:  sh scripts/serve.sh RUN/export [--port 8000]
. "$(dirname "$0")/common.sh"
[ -f "${1:-}/config.json" ] || fail "give a folder with a whole model. For LoRA, train with --merge_lora."
set_up serve
exec "$python" -m transformers.cli.transformers serve "$@" --host 127.0.0.1
