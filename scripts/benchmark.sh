#!/bin/sh
# Measure samestep beside a plain loop and its peers. --help lists the benchmarks.
. "$(dirname "$0")/common.sh"
case " $* " in *" gpu "*) prefer_own_torch ;; esac
set_up benchmarks deepspeed hf quantize
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
exec "$python" -m benchmarks.run "$@"
