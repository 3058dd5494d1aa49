# What `cmake --install` puts in place for `find_package(finegrad)`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/finegrad)
install(TARGETS finegrad EXPORT finegrad-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY src/finegrad TYPE INCLUDE FILES_MATCHING PATTERN *.h PATTERN *.inc)
install(DIRECTORY adapters/libtorch/finegrad TYPE INCLUDE)  # with its sources
install(EXPORT finegrad-targets NAMESPACE finegrad:: DESTINATION ${package_dir})

write_basic_package_version_file(finegrad-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/finegrad-config.cmake cmake/libtorch.cmake
  ${PROJECT_BINARY_DIR}/finegrad-config-version.cmake DESTINATION ${package_dir})
