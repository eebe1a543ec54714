# A toolchain file for Debian's g++-aarch64-linux-gnu. Programs are static, so qemu-user runs them
# without a tree of Arm libraries.

set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
find_program(CMAKE_C_COMPILER aarch64-linux-gnu-gcc REQUIRED)
find_program(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++ REQUIRED)
set(CMAKE_CXX_FLAGS_INIT -Wno-psabi)
set(CMAKE_EXE_LINKER_FLAGS_INIT -static)

# A compiler that was unpacked into a folder has its libraries there too.
if(CMAKE_CXX_COMPILER MATCHES "^(.+)/usr/bin/")
  set(CMAKE_SYSROOT ${CMAKE_MATCH_1})
endif()
