# With a Python, the libtorch is the one in its torch wheel.
if(Python_EXECUTABLE AND NOT TORCH_INSTALL_PREFIX)
  execute_process(COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util; print(importlib.util.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE TORCH_INSTALL_PREFIX OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()

include(${PROJECT_SOURCE_DIR}/cmake/libtorch.cmake)
finegrad_add_libtorch(${CMAKE_CURRENT_SOURCE_DIR})
