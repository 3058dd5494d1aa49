# The extension reads bytecode and changes the interpreter's structures, and the GIL guards its
# state. On a Python that it was not written for, it could give wrong answers.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -c
  "import sysconfig; print(sysconfig.get_config_var('Py_GIL_DISABLED') or 0)"
  OUTPUT_VARIABLE is_free_threaded OUTPUT_STRIP_TRAILING_WHITESPACE)
if(is_free_threaded)
  message(FATAL_ERROR "finegrad: expected a Python with the GIL, got the free-threaded "
    "${Python_EXECUTABLE}. Use the default build of CPython.")
endif()
if(Python_VERSION VERSION_LESS 3.10 OR Python_VERSION VERSION_GREATER_EQUAL 3.15)
  message(FATAL_ERROR "finegrad: expected CPython 3.10 to 3.14, got ${Python_VERSION}. "
    "Use one of those, or a later finegrad.")
endif()
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE native_sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${native_sources})
target_include_directories(_native PRIVATE .)
target_link_libraries(_native PRIVATE finegrad)
set_source_files_properties(native/module.cpp PROPERTIES
  COMPILE_DEFINITIONS FINEGRAD_VERSION="${PROJECT_VERSION}")

if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION finegrad)
else()
  set_target_properties(_native PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/finegrad)
endif()
