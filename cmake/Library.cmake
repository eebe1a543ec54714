# The kernel library. It needs neither PyTorch nor Python.

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/support/*.cpp src/chip/*.cpp)
add_library(foothill STATIC ${library_sources})
add_library(Foothill::foothill ALIAS foothill)
target_include_directories(foothill PUBLIC include PRIVATE src)
