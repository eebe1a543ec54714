find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  set(BUILD_GMOCK OFF)
  FetchContent_Declare(googletest SYSTEM
    GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(googletest)
  target_compile_options(gtest PRIVATE -O0) # Its speed does not matter; its compile time does.
endif()
find_package(Threads REQUIRED)

# The tests of all that multiplies matrices. They also run on the model of AMX.
set(gemm_test_sources attention_test.cpp convolution_test.cpp matmul_test.cpp quantize_test.cpp
  scaled_weights_test.cpp)
add_library(gemm_tests OBJECT fixtures.cpp ${gemm_test_sources})
target_include_directories(gemm_tests PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(gemm_tests PUBLIC foothill GTest::gtest_main Threads::Threads)
target_compile_options(gemm_tests PUBLIC $<$<CONFIG:Release>:-O1>)
# UBSan is here for the kernels, and would slow the tests' own arithmetic.
target_compile_options(gemm_tests PUBLIC $<$<CONFIG:Sanitized>:-fno-sanitize=undefined>)

file(GLOB test_sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *_test.cpp)
list(REMOVE_ITEM test_sources ${gemm_test_sources})
add_executable(foothill_tests ${test_sources})
target_link_libraries(foothill_tests PRIVATE gemm_tests)
add_test(NAME library COMMAND foothill_tests --gtest_brief=1)

if(NOT (FOOTHILL_OMIT AND "amx_model" MATCHES "${FOOTHILL_OMIT}"))
  add_subdirectory(amx_model)
endif()

get_property(kernel_targets GLOBAL PROPERTY foothill_kernel_targets)
list(REMOVE_ITEM kernel_targets portable)
foreach(name ${kernel_targets})
  add_test(NAME ${name}_shares_no_code
    COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DNAMESPACE=${name}
            "-DOBJECTS=$<TARGET_OBJECTS:foothill_${name}>"
            -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
endforeach()
