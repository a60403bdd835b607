#!/bin/sh
# Run the tests marked `oldest` on the oldest supported versions. The arguments go to pytest.
. "$(dirname "$0")/common.sh"
cd "$root"
sh scripts/install_oldest.sh
exec .venv-oldest/bin/python -m pytest -n 2 --dist loadfile -m "oldest and not sweep" "$@"
