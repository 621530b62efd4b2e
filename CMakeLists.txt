# Builds libseqfuse.so (InferMeta and the kernels) and the pybind11 module, and installs them with
# the generated Python and the adapters' source. setup.py drives it.
cmake_minimum_required(VERSION 3.24)
project(seqfuse LANGUAGES CXX)

set(SEQFUSE_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "As in CMAKE_CUDA_ARCHITECTURES")
option(SEQFUSE_WITH_CUDA "Compile the GPU kernels" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# The generator runs whenever CMake configures, which a change to any of its inputs brings about.
set(GENERATED ${PROJECT_BINARY_DIR}/codegen)
file(GLOB_RECURSE generator_inputs CONFIGURE_DEPENDS yaml/*.yaml codegen/*.py codegen/*.j2)
file(GLOB wrappers CONFIGURE_DEPENDS python/_wrappers/[a-z]*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${generator_inputs} ${wrappers})
execute_process(
  COMMAND ${Python_EXECUTABLE} -B -m codegen ${GENERATED}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  COMMAND_ERROR_IS_FATAL ANY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS hosts/core/*.cc infermeta/*.cc kernels/*.cc)
add_library(seqfuse SHARED ${sources} ${GENERATED}/generated/ops.cc)
target_include_directories(seqfuse PUBLIC ${PROJECT_SOURCE_DIR} ${GENERATED})
target_link_libraries(seqfuse PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_compile_options(
  seqfuse PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -fno-math-errno -fno-trapping-math>)
# The CUDA runtime is linked statically and kept private: a framework may bring another version.
if(NOT APPLE)
  target_link_options(seqfuse PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
endif()

if(SEQFUSE_WITH_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES ${SEQFUSE_CUDA_ARCHITECTURES})
  enable_language(CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS kernels/*.cu)
  target_sources(seqfuse PRIVATE ${cuda_sources})
  target_include_directories(seqfuse SYSTEM PRIVATE ${SEQFUSE_CUTE_INCLUDE})
  set_source_files_properties(kernels/no_gpu.cc PROPERTIES HEADER_FILE_ONLY ON)
  set_target_properties(
    seqfuse PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden
                       CUDA_ARCHITECTURES "${SEQFUSE_CUDA_ARCHITECTURES}")
  list(JOIN SEQFUSE_CUDA_ARCHITECTURES " " architectures)
  target_compile_definitions(seqfuse PRIVATE SEQFUSE_CUDA_ARCHITECTURES="${architectures}")
endif()

pybind11_add_module(_core NO_EXTRAS hosts/dlpack/module.cc)
target_link_libraries(_core PRIVATE seqfuse)
set_target_properties(_core PROPERTIES INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)

install(TARGETS seqfuse _core LIBRARY DESTINATION .)
install(DIRECTORY ${GENERATED}/python/ DESTINATION .)
set(shared_headers hosts/core/op.h kernels/funcs/core/context.h kernels/funcs/core/dtype.h
                   kernels/funcs/core/error.h kernels/funcs/core/half.h kernels/funcs/core/macros.h
                   kernels/funcs/core/tensor.h)
function(install_adapter destination)
  foreach(file IN LISTS shared_headers ARGN)
    cmake_path(GET file PARENT_PATH folder)
    install(FILES ${file} DESTINATION ${destination}/${folder})
  endforeach()
endfunction()
install_adapter(_paddle/adapter hosts/paddle/adapter.cc hosts/paddle/attributes.h
                hosts/paddle/eager.h hosts/paddle/memory.cc
                hosts/paddle/python.h hosts/paddle/tensors.h)
install_adapter(jax/adapter hosts/xla/handler.cc)
