# Runs the AMX kernels on any CPU. Their source is compiled as it is, but finds the headers in
# include/ first, where the instructions are plain C++.

add_library(amx_model OBJECT ${amx_sources} avx512.cpp tile_unit.cpp)
target_include_directories(amx_model PRIVATE
  include .. ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(amx_model PRIVATE FOOTHILL_TARGET=amx_model FOOTHILL_VECTOR_BYTES=64)
target_compile_options(amx_model PRIVATE -O1 -ffp-contract=off -Wno-psabi)
# The products take most of the time of these tests.
set_source_files_properties(tile_unit.cpp PROPERTIES COMPILE_OPTIONS -O3)

installer_text(target_installers amx_model ${amx_sources})
configure_file(${PROJECT_SOURCE_DIR}/cmake/targets.h.in ${generated}/amx_model/target.h @ONLY)

add_executable(amx_model_tests machine.cpp tile_state_test.cpp tile_unit_test.cpp)
target_include_directories(amx_model_tests PRIVATE ${generated})
target_link_libraries(amx_model_tests PRIVATE amx_model gemm_tests)
add_test(NAME amx_model COMMAND amx_model_tests --gtest_brief=1 --gtest_filter=Tile*:*/amx)
