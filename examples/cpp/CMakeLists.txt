cmake_minimum_required(VERSION 3.25)
project(QuantizedLinear LANGUAGES CXX)

find_package(Foothill 0.1 REQUIRED)
add_executable(quantized_linear quantized_linear.cpp)
target_link_libraries(quantized_linear PRIVATE Foothill::foothill)

find_package(Threads REQUIRED)
target_link_libraries(quantized_linear PRIVATE Threads::Threads)
