# Includes between the folders go one way. Each folder may include only the folders to its right:
#   cm, verbs, front, engine, fabric
#   urma, front, engine, fabric
#   control or launcher, fabric
#   preload

# The launcher, the device library and the control API all contain the fabric's code. None of them links any other part
# of this project.
add_library(cqpoll_mock_fabric OBJECT
  fabric/fabric.cc
  fabric/fault.cc
  fabric/fault_injection.cc
  fabric/launch_state.cc
  fabric/machine.cc
  fabric/machine_file.cc
  fabric/machine_keys.cc
  fabric/process_slot.cc
  fabric/reach.cc
  fabric/shared_file.cc
  fabric/sysfs.cc
  fabric/text.cc
  fabric/vendor.cc
  fabric/verb.cc)
cqpoll_configure(cqpoll_mock_fabric)

add_library(cqpoll_mock_launcher STATIC
  launcher/environment.cc launcher/launch.cc launcher/shared_name.cc launcher/temporary_folder.cc)
cqpoll_configure(cqpoll_mock_launcher)
target_link_libraries(cqpoll_mock_launcher PRIVATE cqpoll_mock_fabric)

add_library(cqpoll_mock SHARED
  cm/addressing.cc
  cm/connecting.cc
  cm/endpoints.cc
  cm/events.cc
  cm/id.cc
  cm/id_lifecycle.cc
  cm/library.cc
  cm/library_core.cc
  cm/queues.cc
  cm/synchronous.cc
  cm/unsupported.cc
  engine/agent.cc
  engine/cm_addresses.cc
  engine/cm_dispatcher.cc
  engine/cm_id.cc
  engine/cm_ports.cc
  engine/completion_queue.cc
  engine/connect_request.cc
  engine/context.cc
  engine/datagrams.cc
  engine/event_queue.cc
  engine/heap.cc
  engine/memory_windows.cc
  engine/node.cc
  engine/node_core.cc
  engine/pending_completions.cc
  engine/queue_pair.cc
  engine/receive_queue.cc
  engine/region_table.cc
  engine/remote_copy.cc
  engine/remote_memory.cc
  engine/requester.cc
  engine/responder_gate.cc
  engine/route_header.cc
  engine/send_audit.cc
  engine/send_queue.cc
  engine/transitions.cc
  front/call.cc
  front/registry.cc
  front/sysfs_root.cc
  front/tracked.cc
  urma/device.cc
  urma/jetty.cc
  urma/jetty_queue_pairs.cc
  urma/polling.cc
  urma/posting.cc
  urma/queues.cc
  urma/segment.cc
  urma/unsupported.cc
  verbs/address_handle.cc
  verbs/buffers.cc
  verbs/completion.cc
  verbs/data_path.cc
  verbs/device.cc
  verbs/events.cc
  verbs/extended_polling.cc
  verbs/extended_posting.cc
  verbs/fork_safety.cc
  verbs/instrumented_data_path.cc
  verbs/kernel_structures.cc
  verbs/memory.cc
  verbs/memory_windows.cc
  verbs/names.cc
  verbs/query.cc
  verbs/queue_pair.cc
  verbs/queue_pair_trace.cc
  verbs/rates.cc
  verbs/shared_receive_queue.cc
  verbs/unsupported.cc)
add_library(cqpoll::mock ALIAS cqpoll_mock)
cqpoll_configure(cqpoll_mock)
target_link_libraries(cqpoll_mock PRIVATE cqpoll_mock_fabric Threads::Threads)
target_compile_options(cqpoll_mock PRIVATE -fno-semantic-interposition)

# librdmacm and URMA are in the same library, so that a process has one presence on the fabric.
target_include_directories(cqpoll_mock SYSTEM PRIVATE urma/include)
add_library(cqpoll_mock_urma INTERFACE)
target_include_directories(cqpoll_mock_urma SYSTEM INTERFACE urma/include)
target_link_libraries(cqpoll_mock_urma INTERFACE cqpoll_mock)
# If two libraries have the same soname, the linker uses the first. So -libverbs has to find the mock as well.
target_link_directories(cqpoll_mock_urma INTERFACE ${PROJECT_BINARY_DIR}/${CQPOLL_MOCK_DIRECTORY})

include(symbols.cmake)
target_include_directories(cqpoll_mock PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

# The library is linked with nodelete, because the agent thread and the fork handlers must survive a dlclose().
set(symbols ${CMAKE_CURRENT_BINARY_DIR}/generated/symbols.map)
set(aliases ${CMAKE_CURRENT_BINARY_DIR}/generated/aliases.ld ${CMAKE_CURRENT_SOURCE_DIR}/urma/released_names.ld)
target_link_options(cqpoll_mock PRIVATE ${aliases} LINKER:--version-script=${symbols} LINKER:-z,nodelete LINKER:-Bsymbolic-functions)

# The library has a folder of its own, so that no program loads it in place of the system's library by accident.
set_target_properties(cqpoll_mock PROPERTIES
  EXPORT_NAME mock
  OUTPUT_NAME ibverbs
  SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CQPOLL_MOCK_DIRECTORY}
  LINK_DEPENDS "${symbols};${aliases}")
cqpoll_optimise_across_files(cqpoll_mock)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${CQPOLL_MOCK_DIRECTORY})
foreach(name librdmacm.so liburma.so)
  file(CREATE_LINK libibverbs.so.1 ${PROJECT_BINARY_DIR}/${CQPOLL_MOCK_DIRECTORY}/${name} SYMBOLIC)
endforeach()

# Every program of a launch loads the mock, and may bring an older or a newer libstdc++. So the mock has its own copy.
if(CQPOLL_SANITIZE OR CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  target_compile_definitions(cqpoll_mock_launcher PRIVATE CQPOLL_MOCK_IS_SANITIZED)
else()
  include(CheckLinkerFlag)
  check_linker_flag(CXX -static-libstdc++ CQPOLL_HAS_STATIC_LIBSTDCXX)
  if(CQPOLL_HAS_STATIC_LIBSTDCXX)
    target_link_options(cqpoll_mock PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL)
  endif()
endif()

add_subdirectory(preload)

# A test that links this library also loads the mock in place of libibverbs, and needs no launcher.
cqpoll_add_library(mock_control STATIC control/test_fabric.cc $<TARGET_OBJECTS:cqpoll_mock_fabric>)
target_link_libraries(cqpoll_mock_control PUBLIC cqpoll_mock PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(cqpoll_mock_control cqpoll_preloaded_libraries)
