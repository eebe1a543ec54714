# foothill._C: the npu device, the operators and their bindings, in one Python extension.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP REQUIRED)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# PyTorch's own CMake package looks for CUDA and sets global flags; these two libraries suffice.
add_library(torch_wheel INTERFACE)
target_include_directories(torch_wheel SYSTEM INTERFACE
  ${torch_root}/include ${torch_root}/include/torch/csrc/api/include)
target_link_libraries(torch_wheel INTERFACE
  ${torch_root}/lib/libtorch_cpu.so ${torch_root}/lib/libc10.so)
# at::parallel_for is a template, and serial unless its caller is compiled with OpenMP.
target_link_libraries(torch_wheel INTERFACE OpenMP::OpenMP_CXX)
# The headers that declare every operator at once cost seconds a file: these macros forbid them.
target_compile_definitions(torch_wheel INTERFACE
  AT_PER_OPERATOR_HEADERS TORCH_ASSERT_ONLY_METHOD_OPERATORS)

file(GLOB_RECURSE torch_sources CONFIGURE_DEPENDS src/torch/*.cpp)
add_library(foothill_torch OBJECT ${torch_sources})
target_include_directories(foothill_torch PUBLIC src)
target_link_libraries(foothill_torch PUBLIC foothill torch_wheel)
target_compile_options(foothill_torch PRIVATE $<$<CONFIG:Release>:-O2>)
# Operators only check arguments and call kernels, and compile in half the time at -O1.
set(operator_sources ${torch_sources})
list(FILTER operator_sources INCLUDE REGEX "/src/torch/(ops/|distributed/|device/aten_[^m])")
set_source_files_properties(${operator_sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
target_precompile_headers(foothill_torch PRIVATE <ATen/core/Tensor.h> <torch/library.h>)

file(GLOB binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
Python_add_library(_C MODULE WITH_SOABI ${binding_sources})
target_link_libraries(_C PRIVATE foothill_torch ${torch_root}/lib/libtorch_python.so)
target_compile_options(_C PRIVATE $<$<CONFIG:Release>:-O1>)
