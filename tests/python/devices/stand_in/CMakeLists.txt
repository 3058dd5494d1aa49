# Only so that clang-tidy knows how these are compiled: the tests build them with their own command.
add_library(stand_in OBJECT EXCLUDE_FROM_ALL device.cpp driver.cpp)
target_link_libraries(stand_in PRIVATE finegrad::libtorch)

# NVIDIA's wheels lie beside PyTorch's, and may be installed after this is configured.
cmake_path(SET nvidias NORMALIZE ${FINEGRAD_TORCH_INCLUDE}/../../nvidia/cu13/include)
target_include_directories(stand_in SYSTEM PRIVATE ${nvidias})
