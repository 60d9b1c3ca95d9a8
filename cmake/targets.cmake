# Where the mock's libibverbs.so.1 is, from the folder that holds bin/.
set(CQPOLL_MOCK_DIRECTORY lib/cqpoll/mock)

# The interface to the module is private: transport/backends/rdma/nic.h and the types that it uses. The name carries the
# last release that changed their binary layout, so that no program loads a module with another layout.
set(CQPOLL_URMA_MODULE libcqpoll_urma-0.2.0)

# Where CMAKE_UNITY_BUILD is on, a target's sources from one folder are one unit, so the standard headers are read once.
# Clang's analyser looks into included sources only if the unit's name holds "UnifiedSource".
function(cqpoll_unite_folders target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cc$")
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "UnifiedSource/${folder}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# No source is a C++ module, so CMake need not scan for them.
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# What every target of this project is built with. None of it reaches a parent project's targets.
function(cqpoll_configure target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(${target} PRIVATE CQPOLL_VERSION="${PROJECT_VERSION}")
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-missing-field-initializers
    $<$<CXX_COMPILER_ID:Clang>:-Wno-sign-conversion> # GCC leaves that out of -Wconversion
    $<$<BOOL:${CQPOLL_WERROR}>:-Werror>)
  set_target_properties(${target} PROPERTIES
    CXX_EXTENSIONS OFF
    POSITION_INDEPENDENT_CODE ON
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  cqpoll_unite_folders(${target})
  if(CMAKE_UNITY_BUILD) # in a unit, GCC takes each source for a header
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  endif()
  if(CQPOLL_SANITIZE)
    target_compile_options(${target} PRIVATE
      -fsanitize=${CQPOLL_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer
      $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>) # GCC's manual says that sanitizers cause false reports of it
    target_compile_definitions(${target} PRIVATE _GLIBCXX_ASSERTIONS)
    target_link_options(${target} PUBLIC -fsanitize=${CQPOLL_SANITIZE})
  endif()
endfunction()

# A library whose public headers are in include/ beside the calling CMakeLists.txt.
function(cqpoll_add_library name)
  add_library(cqpoll_${name} ${ARGN})
  add_library(cqpoll::${name} ALIAS cqpoll_${name})
  cqpoll_configure(cqpoll_${name})
  set_target_properties(cqpoll_${name} PROPERTIES EXPORT_NAME ${name})
  target_include_directories(cqpoll_${name} PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  target_compile_options(cqpoll_${name} PRIVATE -fno-semantic-interposition)
  set_target_properties(cqpoll_${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
    INSTALL_RPATH $ORIGIN
    VERSION ${PROJECT_VERSION}
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endfunction()

function(cqpoll_add_program name)
  cmake_parse_arguments(PARSE_ARGV 1 program "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${program_SOURCES})
  cqpoll_configure(${name})
  target_link_libraries(${name} PRIVATE ${program_LIBRARIES})
endfunction()

# The data path runs through several small files, so a release build optimises across them. The objects keep their
# ordinary code too, for programs that are linked without that.
function(cqpoll_optimise_across_files)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT CQPOLL_SANITIZE)
    foreach(target IN LISTS ARGN)
      target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-flto=auto -ffat-lto-objects>)
    endforeach()
  endif()
endfunction()
