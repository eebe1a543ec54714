# The kernel library. It needs neither PyTorch nor Python.

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS
  src/support/*.cpp src/chip/*.cpp src/kernels/*.cpp src/aicore/*.cpp src/triton/*.cpp)
set(every_target_sources ${library_sources})
list(FILTER library_sources EXCLUDE REGEX "/isa/[^/]*$")
list(FILTER every_target_sources INCLUDE REGEX "/isa/[^/]*$")
list(FILTER every_target_sources EXCLUDE REGEX "/(amd|amx|bf16)_[^/]*$")
# For tools/test_*.sh: a regular expression for folders of src/ and targets to leave out.
if(FOOTHILL_OMIT)
  list(FILTER library_sources EXCLUDE REGEX "/src/(${FOOTHILL_OMIT})/[^/]*$")
endif()

add_library(foothill STATIC ${library_sources})
add_library(Foothill::foothill ALIAS foothill)
target_compile_features(foothill PUBLIC cxx_std_20)
target_include_directories(foothill
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src ${generated})
target_compile_options(foothill PRIVATE -ffp-contract=off $<$<CONFIG:Release>:-O2>)

# The C++ of a target's install(), from its sources. A file x.cpp defines install_x(KernelTable&).
function(installer_text result name)
  set(declarations "")
  set(calls "")
  foreach(source ${ARGN})
    cmake_path(GET source STEM stem)
    string(APPEND declarations "void install_${stem}(KernelTable& table);\n")
    string(APPEND calls "  install_${stem}(table);\n")
  endforeach()
  set(${result} "namespace foothill::${name} {\n${declarations}\
inline void install([[maybe_unused]] KernelTable& table) {\n${calls}}\n}\n" PARENT_SCOPE)
endfunction()

# Compiles files of the `isa` folders for one instruction set, into namespace foothill::<name>.
function(add_kernel_target name vector_bytes)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SOURCES;OPTIONS")
  if(FOOTHILL_OMIT AND name MATCHES "${FOOTHILL_OMIT}")
    installer_text(text ${name})
    set(target_installers "${target_installers}${text}" PARENT_SCOPE)
    return()
  endif()
  add_library(foothill_${name} OBJECT ${arg_SOURCES})
  target_include_directories(foothill_${name} PRIVATE include src)
  target_compile_definitions(foothill_${name} PRIVATE
    FOOTHILL_TARGET=${name} FOOTHILL_VECTOR_BYTES=${vector_bytes})
  # Optimised in every configuration: a shared inline function that is left out of line could be
  # linked, with this target's instructions, into code that runs on any CPU.
  target_compile_options(foothill_${name} PRIVATE
    $<IF:$<CONFIG:Sanitized>,-O1,-O2> -ffp-contract=off ${arg_OPTIONS})
  list(LENGTH arg_SOURCES count)
  if(vector_bytes GREATER 16 AND count GREATER 4)
    # The x86 intrinsics take over a second to parse.
    target_precompile_headers(foothill_${name} PRIVATE <kernels/simd/vector.h>)
    # GCC 12 warns of the undefined vectors in its own intrinsics, and forgets the pragma that
    # silences it when it precompiles the header.
    if(vector_bytes EQUAL 64 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
      target_compile_options(foothill_${name} PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized)
    endif()
  endif()
  target_sources(foothill PRIVATE $<TARGET_OBJECTS:foothill_${name}>)
  set_property(GLOBAL APPEND PROPERTY foothill_kernel_targets ${name})

  installer_text(text ${name} ${arg_SOURCES})
  set(target_installers "${target_installers}${text}" PARENT_SCOPE)
endfunction()

set(integer_gemm src/kernels/gemm/isa/integer_gemm.cpp)
file(GLOB amx_sources CONFIGURE_DEPENDS src/kernels/*/isa/amx_*.cpp)
file(GLOB bf16_sources CONFIGURE_DEPENDS src/kernels/*/isa/bf16_*.cpp)
add_kernel_target(portable 16 SOURCES ${every_target_sources})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  set(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16 -DFOOTHILL_VNNI)
  file(GLOB amd_sources CONFIGURE_DEPENDS src/kernels/*/isa/amd_*.cpp)
  add_kernel_target(avx2 32 SOURCES ${every_target_sources} OPTIONS ${avx2})
  add_kernel_target(avx_vnni 32 SOURCES ${integer_gemm} OPTIONS ${avx2} -mavxvnni -DFOOTHILL_VNNI)
  add_kernel_target(avx512 64 SOURCES ${every_target_sources} OPTIONS ${avx512})
  add_kernel_target(avx512_vnni 64 SOURCES ${integer_gemm}
    OPTIONS ${avx512} -mavx512vnni -DFOOTHILL_VNNI)
  add_kernel_target(avx512_amd 64 SOURCES ${bf16_sources} ${amd_sources} OPTIONS ${avx512_bf16})
  add_kernel_target(amx 64 SOURCES ${amx_sources} OPTIONS ${avx512_bf16})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernel_target(neon 16 SOURCES ${every_target_sources} OPTIONS -DFOOTHILL_NEON)
  add_kernel_target(neon_dot 16 SOURCES ${integer_gemm}
    OPTIONS -march=armv8.2-a+dotprod -DFOOTHILL_NEON -DFOOTHILL_SDOT)
  add_kernel_target(neon_i8mm 16 SOURCES ${integer_gemm}
    OPTIONS -march=armv8.2-a+dotprod+i8mm -DFOOTHILL_NEON -DFOOTHILL_SDOT -DFOOTHILL_I8MM)
  add_kernel_target(neon_bf16 16 SOURCES ${bf16_sources}
    OPTIONS -march=armv8.2-a+bf16 -DFOOTHILL_NEON)
endif()
configure_file(cmake/targets.h.in ${generated}/kernels/targets.h @ONLY)
