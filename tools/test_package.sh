#!/bin/sh
# Installs the C++ library of the build $1, and builds and runs examples/cpp against that alone.
set -eu
cd "$(dirname "$0")/.."
work=$PWD/build/package
rm -rf "$work"

cmake --install "$1" --component cpp --prefix "$work/staged" >/dev/null
mv "$work/staged" "$work/prefix" # Packagers move what they install.
diff -r include "$work/prefix/include"
if grep -rF "$PWD" --include='*.cmake' "$work/prefix"; then
  echo "The installed package refers to the checkout." >&2
  exit 1
fi

cmake -S examples/cpp -B "$work/example" -G Ninja --log-level=WARNING \
  -DCMAKE_PREFIX_PATH="$work/prefix" -DCMAKE_CXX_FLAGS="-Wall -Wextra -Wpedantic -Werror"
cmake --build "$work/example"
"$work/example/quantized_linear"
