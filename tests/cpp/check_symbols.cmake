# Fails if objects that were compiled for one instruction set define a function outside its
# namespace. The linker keeps one copy of such a function, and could give this one to an older CPU.

list(FILTER OBJECTS INCLUDE REGEX "\\.o$") # A precompiled header is listed too.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECTS}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]*" functions "${symbols}")
if(NOT functions)
  message(FATAL_ERROR "No function was found in ${OBJECTS}")
endif()
string(LENGTH ${NAMESPACE} length)
list(FILTER functions EXCLUDE REGEX "${length}${NAMESPACE}|__clang_call_terminate")
if(functions)
  message(FATAL_ERROR "Shared functions were compiled for ${NAMESPACE}: ${functions}")
endif()
