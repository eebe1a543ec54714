# foothill._C: the npu device, the operators and their bindings, in one Python extension.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# The headers lie beside the libraries' real folder. In a conda environment that is not the package's.
file(REAL_PATH ${torch_root}/lib/libc10.so c10_library)
cmake_path(GET c10_library PARENT_PATH torch_libraries)
cmake_path(REPLACE_FILENAME torch_libraries include OUTPUT_VARIABLE torch_headers)

# PyTorch's own CMake package looks for CUDA and sets global flags; these two libraries suffice.
add_library(torch_wheel INTERFACE)
target_include_directories(torch_wheel SYSTEM INTERFACE
  ${torch_headers} ${torch_headers}/torch/csrc/api/include)
target_link_libraries(torch_wheel INTERFACE
  ${torch_root}/lib/libtorch_cpu.so ${torch_root}/lib/libc10.so)
# at::parallel_for is a template, and serial unless its caller is compiled with OpenMP. The runtime
# is not linked, and comes with libtorch_cpu: some wheels rename theirs, so ours would be a second.
target_compile_options(torch_wheel INTERFACE -fopenmp)
# The headers that declare every operator at once cost seconds a file: these macros forbid them.
target_compile_definitions(torch_wheel INTERFACE
  AT_PER_OPERATOR_HEADERS TORCH_ASSERT_ONLY_METHOD_OPERATORS)

include(cmake/Pybind.cmake)

# Each unit spends seconds on PyTorch's headers, even precompiled, so many files share one. A unit
# that has `unit_bytes` of source ends with its folder, so that an edit seldom regroups the others.
function(compile_in_units target optimisation)
  set(unit_bytes 90000)
  set(unit 0)
  set(bytes 0)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    if(bytes GREATER unit_bytes AND NOT folder STREQUAL last_folder)
      math(EXPR unit "${unit} + 1")
      set(bytes 0)
    endif()
    set(last_folder ${folder})
    file(SIZE ${source} size)
    math(EXPR bytes "${bytes} + ${size}")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${unit})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_include_directories(${target} PRIVATE src)
  target_link_libraries(${target} PRIVATE foothill torch_wheel)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:${optimisation} -fno-plt>)
endfunction()

# Every call on an npu passes through the device, or through these files of the operators' framework.
file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS src/torch/device/*.cpp
  src/torch/ops/core/call.cpp src/torch/ops/core/definition.cpp src/torch/ops/core/registration.cpp)
add_library(foothill_device OBJECT ${device_sources})
compile_in_units(foothill_device -O2)

# The rest only checks arguments and calls kernels, and compiles in half the time at -O1.
file(GLOB_RECURSE operator_sources CONFIGURE_DEPENDS src/torch/*.cpp)
list(REMOVE_ITEM operator_sources ${device_sources})
add_library(foothill_operators OBJECT ${operator_sources})
compile_in_units(foothill_operators -O1)
target_precompile_headers(foothill_operators PRIVATE <ATen/core/Tensor.h> <torch/library.h>)

file(GLOB binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
Python_add_library(_C MODULE WITH_SOABI ${binding_sources})
compile_in_units(_C -O1)
target_link_libraries(_C PRIVATE
  foothill_device foothill_operators ${torch_root}/lib/libtorch_python.so)
