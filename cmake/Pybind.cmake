# Our bindings take and derive from PyTorch's classes. pybind11 shares classes only between modules
# that name its ABI alike, and otherwise fails at import.

set(abi_pattern "__pybind11_internals_v([0-9]+)(_[A-Za-z0-9_]*)__")
file(STRINGS ${torch_root}/lib/libtorch_python.so torch_abi REGEX ${abi_pattern} LIMIT_COUNT 1)
if(torch_abi MATCHES ${abi_pattern})
  set(abi_version ${CMAKE_MATCH_1})
  set(abi_platform ${CMAKE_MATCH_2})

  # A wheel of PyTorch has its own copy of the headers. In a conda environment they are a package.
  file(STRINGS ${torch_headers}/pybind11/detail/internals.h matching
    REGEX "define PYBIND11_INTERNALS_VERSION ${abi_version}$")
  if(NOT matching)
    message(FATAL_ERROR "This PyTorch was built with version ${abi_version} of pybind11's ABI, but \
the headers in ${torch_headers} have another. Run `conda install pybind11-abi=${abi_version}`.")
  endif()

  # Before pybind11 3, the name holds the release of the compiler, whose ABI is in fact stable.
  if(abi_platform MATCHES "^(_[a-z]+)_libstdcpp(_cxxabi[0-9]+)$")
    target_compile_definitions(torch_wheel INTERFACE
      PYBIND11_COMPILER_TYPE="${CMAKE_MATCH_1}" PYBIND11_BUILD_ABI="${CMAKE_MATCH_2}")
  endif()
endif()
