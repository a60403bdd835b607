#!/bin/sh
# Score an export with lm-eval:  sh scripts/score.sh RUN/export --tasks gsm8k [--limit 100]
. "$(dirname "$0")/common.sh"
[ -d "${1:-}" ] || fail "give a run's export folder, then lm-eval's arguments."
export_folder=$1
shift
set_up score
model=$("$python" - "$export_folder" <<'END'
import json, pathlib, sys

folder = pathlib.Path(sys.argv[1]).resolve()
model = {"pretrained": str(folder), "tokenizer": str(folder)}
if (adapter := folder / "adapter_config.json").exists():
    base = json.loads(adapter.read_bytes())["base_model_name_or_path"]
    model.update(pretrained=base, peft=str(folder), dtype="float32")
print(json.dumps(model))
END
)
if [ "$(count_gpus)" -gt 0 ]; then device=cuda; else device=cpu; fi
exec "$python" -m lm_eval run --model hf --model_args "$model" --device "$device" "$@"
