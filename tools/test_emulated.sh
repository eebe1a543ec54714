#!/bin/sh
# Runs the C++ tests on emulated CPUs: three kinds of Arm, and an x86 from before AVX, which shows
# that no newer instruction leaks. Needs Debian's g++-aarch64-linux-gnu, qemu-user and googletest.
# Run `make build-tests` first.
set -eu
cd "$(dirname "$0")/.."
PATH="$PWD/.venv/bin:$PATH"

cmake -S . -B build/arm -G Ninja -DFOOTHILL_TESTS=ON \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
  -DCMAKE_CXX_FLAGS=-Wno-psabi -DCMAKE_EXE_LINKER_FLAGS=-static \
  -DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=/usr/src/googletest
cmake --build build/arm
ctest --test-dir build/arm --output-on-failure -R shares_no_code
for cpu in max neoverse-n1 cortex-a72; do
  qemu-aarch64 -cpu $cpu build/arm/tests/cpp/foothill_tests --gtest_brief=1 --gtest_filter='*/neon'
done
qemu-x86_64 -cpu Nehalem build/extension/tests/cpp/foothill_tests --gtest_brief=1
