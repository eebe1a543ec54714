#!/bin/sh
# Unpacks Debian's GoogleTest under the folder $1 if the machine has none. Needs no root.
# Where that cannot be done, CMake falls back on FetchContent.
set -eu

if echo '#include <gtest/gtest.h>' | "${CXX:-c++}" -std=c++20 -E -x c++ - >/dev/null 2>&1; then
  exit 0
fi
if [ -d "$1/usr" ] || ! command -v apt-get >/dev/null; then
  exit 0
fi

mkdir -p "$1/apt/lists/partial"
cd "$1/apt"
# The machine's own package lists may be missing or stale, and only root can refresh them.
private_apt() { apt-get -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" "$@"; }
download() { "$1" download libgtest-dev libgmock-dev; }

if download apt-get 2>/dev/null || { private_apt update && download private_apt; }; then
  for package in ./*.deb; do dpkg -x "$package" unpacked; done
  mv unpacked/usr ..
else
  echo "Debian's GoogleTest is out of reach; CMake will fetch its source." >&2
fi
