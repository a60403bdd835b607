#!/bin/sh
# Make .venv-oldest, once: Python 3.12 and constraints-oldest.txt, with micromamba.
. "$(dirname "$0")/common.sh"
folder=$root/.venv-oldest
versions=$root/constraints-oldest.txt

if ! cmp -s "$versions" "$folder/constraints-oldest.txt"; then
    command -v micromamba >/dev/null || fail "this needs micromamba: see https://mamba.readthedocs.io"
    echo "Installing into $folder. This happens once." >&2
    micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge \
        python=3.12 pip "pytorch=$(sed -n 's/^torch==//p' "$versions")=cpu*"
    "$folder/bin/python" -m pip install --quiet --requirement "$versions"
    cp "$versions" "$folder/constraints-oldest.txt"
fi
# torch_xla needs this torch. It stands apart, as transformers acts otherwise wherever it finds it.
if [ "${1:-}" = xla ] && [ ! -d "$folder/xla/torch_xla" ]; then
    "$folder/bin/python" -m pip install --quiet --target "$folder/xla" --no-deps torch_xla==2.9.0
fi
