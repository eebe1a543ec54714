# What the Python package holds besides its sources, which scikit-build-core copies itself.

execute_process(
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/pin_torch.py
  OUTPUT_VARIABLE torch_release OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

function(install_text path text)
  cmake_path(GET path PARENT_PATH folder)
  file(WRITE ${PROJECT_BINARY_DIR}/package/${path} "${text}")
  install(FILES ${PROJECT_BINARY_DIR}/package/${path} DESTINATION ./${folder} COMPONENT python)
endfunction()

install(TARGETS _C DESTINATION foothill COMPONENT python)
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
endif()
install_text(zz_foothill_compat.pth "${search_path}")
