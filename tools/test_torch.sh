#!/bin/sh
# Tests the checkout on one release of PyTorch: test_torch.sh FOLDER RELEASE [PYTEST_ARGUMENT ...]
#
# Makes a conda environment with conda-forge's CPU build of RELEASE, such as 2.10, builds Foothill
# in it, and runs the Python tests. FOLDER keeps the environment and the build for the next run.
# It needs micromamba.
set -eu
[ $# -ge 2 ] || { sed -n '2,6s/^# \{0,1\}//p' "$0" >&2; exit 2; }
command -v micromamba >/dev/null || { echo "$0 needs micromamba on PATH" >&2; exit 2; }
release=$2
mkdir -p "$1"
work=$(cd "$1" && pwd)/torch-$release
shift 2
cd "$(dirname "$0")/.."

[ -x "$work/env/bin/python" ] ||
  micromamba create --yes --quiet --prefix "$work/env" --override-channels --channel conda-forge \
    python=3.11 pip numpy "pytorch=$release.*=cpu*"
export PATH="$work/env/bin:$PATH"

# Without the build's own pin, which would replace the environment's PyTorch.
for group in build test; do python tools/requirements.py $group; done | grep -v '^torch==' |
  pip install --quiet --requirement /dev/stdin
pip install --verbose --no-build-isolation --editable . -Cbuild-dir="$work/build"
pytest -q -rsfE "$@"
