# The libraries that the launcher preloads beside the mock. They are never sanitized, and need only the C library.
set(CQPOLL_SANITIZE "")

function(cqpoll_add_preloaded_library target file)
  add_library(${target} SHARED ${ARGN})
  cqpoll_configure(${target})
  target_compile_options(${target} PRIVATE -O2 -fno-sanitize=all -fno-lto -fno-exceptions)
  target_link_options(${target} PRIVATE LINKER:--as-needed)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${file}
    PREFIX ""
    SUFFIX ""
    UNITY_BUILD OFF
    BUILD_WITH_INSTALL_RPATH ON
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CQPOLL_MOCK_DIRECTORY})
endfunction()

cqpoll_add_preloaded_library(cqpoll_interposer libcqpoll_interposer.so files.cc libraries.cc redirect.cc)
target_compile_definitions(cqpoll_interposer PRIVATE CQPOLL_URMA_MODULE="${CQPOLL_URMA_MODULE}.so")
target_link_options(cqpoll_interposer PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/interposer.map)

set(rdmacm ${PROJECT_BINARY_DIR}/${CQPOLL_MOCK_DIRECTORY}/librdmacm.so.1)
if(IS_SYMLINK ${rdmacm}) # A build folder of cqpoll 0.1 has a link to the mock there, which the linker refuses.
  file(REMOVE ${rdmacm})
endif()
cqpoll_add_preloaded_library(cqpoll_rdmacm_stand_in librdmacm.so.1 stand_in.cc)
cqpoll_add_preloaded_library(cqpoll_urma_stand_in liburma.so.0 stand_in.cc)
target_link_options(cqpoll_rdmacm_stand_in PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/stand_in.map)
foreach(target cqpoll_rdmacm_stand_in cqpoll_urma_stand_in)
  target_link_libraries(${target} PRIVATE -Wl,--no-as-needed cqpoll_mock -Wl,--as-needed)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN)
endforeach()

add_custom_target(cqpoll_preloaded_libraries)
add_dependencies(cqpoll_preloaded_libraries cqpoll_interposer cqpoll_rdmacm_stand_in cqpoll_urma_stand_in)
