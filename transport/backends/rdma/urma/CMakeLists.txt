# The module is not linked to the transport. The transport loads the module by name.
function(cqpoll_add_urma_module target library folder)
  add_library(${target} MODULE jetty.cc urma_context.cc urma_devices.cc urma_paths.cc urma_port.cc
              urma_queues.cc urma_segments.cc)
  cqpoll_configure(${target})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/transport/include ${PROJECT_SOURCE_DIR}/runtime/include)
  target_link_libraries(${target} PRIVATE ${library})
  if(NOT CQPOLL_SANITIZE)
    target_link_options(${target} PRIVATE LINKER:-z,defs)
  endif()
  set_target_properties(${target} PROPERTIES
    PREFIX ""
    OUTPUT_NAME ${CQPOLL_URMA_MODULE}
    CXX_VISIBILITY_PRESET hidden
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
  cqpoll_optimise_across_files(${target})
endfunction()

# This build goes in the mock's folder, which the loader searches only under `cqpoll mock`.
if(cqpoll_builds_mock)
  cqpoll_add_urma_module(cqpoll_urma_on_mock cqpoll_mock_urma ${CQPOLL_MOCK_DIRECTORY})
endif()
if(TARGET umdk::urma)
  cqpoll_add_urma_module(cqpoll_urma umdk::urma lib)
endif()
