# What `cmake --install` gives C++ users: the library, the public headers and find_package(Foothill).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Foothill)
install(TARGETS foothill EXPORT Foothill
  ARCHIVE COMPONENT cpp INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/foothill TYPE INCLUDE COMPONENT cpp)
# The library depends on nothing, so its exported target is the whole package.
install(EXPORT Foothill NAMESPACE Foothill:: FILE FoothillConfig.cmake
  DESTINATION ${package_folder} COMPONENT cpp)
write_basic_package_version_file(FoothillConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/FoothillConfigVersion.cmake
  DESTINATION ${package_folder} COMPONENT cpp)
