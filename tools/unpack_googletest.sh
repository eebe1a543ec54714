#!/bin/sh
# Unpacks Debian's GoogleTest under the folder $1 if the machine has none.
set -eu

if ! echo '#include <gtest/gtest.h>' | "${CXX:-c++}" -std=c++20 -E -x c++ - >/dev/null 2>&1; then
  "$(dirname "$0")/unpack_debian.sh" "$1" libgtest-dev libgmock-dev ||
    echo "Debian's GoogleTest is out of reach; CMake will fetch its source." >&2
fi
