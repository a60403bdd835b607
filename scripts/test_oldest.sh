#!/bin/sh
# Run the tests marked `oldest` on Python 3.12 and constraints-oldest.txt. The arguments go to
# pytest. It makes that environment once, with micromamba, in .venv-oldest.
. "$(dirname "$0")/common.sh"
cd "$root"
folder=$root/.venv-oldest
versions=constraints-oldest.txt

if ! cmp -s "$versions" "$folder/$versions"; then
    command -v micromamba >/dev/null || fail "this needs micromamba: see https://mamba.readthedocs.io"
    echo "Installing into $folder. This happens once." >&2
    micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge \
        python=3.12 pip "pytorch=$(sed -n 's/^torch==//p' "$versions")=cpu*"
    "$folder/bin/python" -m pip install --quiet --requirement "$versions"
    cp "$versions" "$folder/$versions"
fi
exec "$folder/bin/python" -m pytest -n 2 --dist loadfile -m "oldest and not sweep" "$@"
