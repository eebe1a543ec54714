# What the Python package holds besides its sources, which scikit-build-core copies itself.

execute_process(
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/pin_torch.py
  OUTPUT_VARIABLE torch_release OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

function(install_text path text)
  cmake_path(GET path PARENT_PATH folder)
  file(WRITE ${PROJECT_BINARY_DIR}/package/${path} "${text}")
  cmake_path(SET destination NORMALIZE ./${folder})
  install(FILES ${PROJECT_BINARY_DIR}/package/${path} DESTINATION ${destination} COMPONENT python)
endfunction()

add_executable(_describe_machine src/programs/describe_machine.cpp)
target_include_directories(_describe_machine PRIVATE src)
target_link_libraries(_describe_machine PRIVATE foothill)

install(TARGETS _C _describe_machine DESTINATION foothill COMPONENT python)
install_text(foothill/_build.py "TORCH_RELEASE = \"${torch_release}\"\n")

# Libraries ask importlib.metadata for torch_npu's version, which upstream keeps equal to PyTorch's.
# A wheel can hold only its own .dist-info, so this is in the older format.
install_text(foothill/compat/torch_npu-${torch_release}.egg-info/PKG-INFO "Metadata-Version: 2.1
Name: torch_npu
Version: ${torch_release}
Summary: Foothill's stand-in for torch_npu. It is installed and removed with foothill.
")

# Python reads .pth files in the order of their names, and a real torch_npu must come first.
set(search_path "foothill/compat\n")
if(SKBUILD_STATE STREQUAL "editable")
  string(APPEND search_path "${PROJECT_SOURCE_DIR}/python/foothill/compat\n")
  # pytest takes the editable loader for a part of our plugin, and would warn every suite that it
  # was imported too early. These words in a docstring prevent that.
  string(APPEND search_path "import sys; vars(sys.modules.get('_editable_skbc_foothill', \
type(sys)(''))).update(__doc__='PYTEST_DONT_REWRITE')\n")
endif()
install_text(zz_foothill_compat.pth "${search_path}")
