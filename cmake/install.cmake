# Programs find the mock and the libraries from their own place, so the folders are fixed and the tree may be moved.
include(CMakePackageConfigHelpers)
set(package_folder lib/cmake/cqpoll)
set(component_list "set(cqpoll_components)\n")

function(cqpoll_install_pkg_config name requires flags)
  list(JOIN requires ", " requires)
  list(JOIN flags " " flags)
  configure_file(cmake/component.pc.in pkgconfig/cqpoll-${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/pkgconfig/cqpoll-${name}.pc DESTINATION lib/pkgconfig)
endfunction()

# cqpoll_install_component(NAME [HEADERS files...] [NEEDS components...] [MODULES for pkg-config...] [FLAGS to link with...])
function(cqpoll_install_component name)
  if(NOT TARGET cqpoll_${name})
    return()
  endif()
  cmake_parse_arguments(PARSE_ARGV 1 component "" "" "HEADERS;NEEDS;MODULES;FLAGS")
  install(TARGETS cqpoll_${name} EXPORT cqpoll_${name} DESTINATION lib INCLUDES DESTINATION include)
  install(EXPORT cqpoll_${name} NAMESPACE cqpoll:: FILE ${name}-targets.cmake DESTINATION ${package_folder})
  get_target_property(folder cqpoll_${name} SOURCE_DIR)
  foreach(header IN LISTS component_HEADERS)
    cmake_path(GET header PARENT_PATH below)
    install(FILES ${folder}/include/cqpoll/${header} DESTINATION include/cqpoll/${below})
  endforeach()
  # What is kept for optimising across files would tie users to this very compiler.
  if(NOT BUILD_SHARED_LIBS AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    install(CODE "execute_process(COMMAND \"${CMAKE_OBJCOPY}\" -R .gnu.lto_* -R .gnu.debuglto_*
                  \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/lib/$<TARGET_FILE_NAME:cqpoll_${name}>\")")
  endif()
  string(APPEND component_list "list(APPEND cqpoll_components ${name})\nset(cqpoll_${name}_needs ${component_NEEDS})\n")
  set(component_list "${component_list}" PARENT_SCOPE)

  list(TRANSFORM component_NEEDS PREPEND cqpoll- OUTPUT_VARIABLE requires)
  list(APPEND requires ${component_MODULES})
  cqpoll_install_pkg_config(${name} "${requires}" "${component_FLAGS}")
endfunction()

# glog 0.7 usually has no pkg-config file.
cqpoll_find_module(glog libglog)
if(TARGET PkgConfig::cqpoll_glog)
  set(glog_for_pkg_config MODULES libglog)
else()
  set(glog_for_pkg_config FLAGS -lglog)
endif()
cqpoll_install_component(runtime HEADERS error.h poller.h poller_group.h process.h runtime.h scope.h timer.h worker.h
                         ${glog_for_pkg_config} MODULES hwloc FLAGS -pthread -ldl)
cqpoll_install_component(verbs_source HEADERS verbs_source.h NEEDS runtime MODULES libibverbs)
cqpoll_install_component(urma_source HEADERS urma_source.h NEEDS runtime FLAGS -lurma)
cqpoll_install_component(transport HEADERS batch.h connection.h memory.h message.h method_stats.h transport.h
                         NEEDS runtime MODULES libibverbs)
cqpoll_install_component(flags HEADERS flags.h NEEDS transport MODULES gflags)
cqpoll_install_component(stream NEEDS transport)
cqpoll_install_component(asio HEADERS asio.h beast.h detail/asio_actions.h detail/asio_batch.h detail/asio_blocking.h
                         detail/asio_operation.h NEEDS stream)
cqpoll_install_component(grpc HEADERS grpc.h NEEDS stream MODULES grpc++)
cqpoll_install_component(protobuf HEADERS protobuf.h NEEDS stream MODULES protobuf)
cqpoll_install_component(prometheus HEADERS prometheus.h NEEDS transport MODULES prometheus-cpp-core)
cqpoll_install_component(thrift HEADERS thrift.h NEEDS stream MODULES thrift)
if(TARGET cqpoll_urma)
  install(TARGETS cqpoll_urma LIBRARY DESTINATION lib)
endif()

# The mock's libibverbs is in a folder that no loader searches.
if(cqpoll_builds_mock)
  install(TARGETS cqpoll_mock EXPORT cqpoll_mock LIBRARY DESTINATION ${CQPOLL_MOCK_DIRECTORY})
  install(TARGETS cqpoll_interposer cqpoll_rdmacm_stand_in cqpoll_urma_stand_in LIBRARY DESTINATION ${CQPOLL_MOCK_DIRECTORY})
  install(FILES ${PROJECT_BINARY_DIR}/${CQPOLL_MOCK_DIRECTORY}/librdmacm.so ${PROJECT_BINARY_DIR}/${CQPOLL_MOCK_DIRECTORY}/liburma.so
          DESTINATION ${CQPOLL_MOCK_DIRECTORY})
  install(TARGETS cqpoll_mock_control EXPORT cqpoll_mock ARCHIVE DESTINATION lib INCLUDES DESTINATION include)
  install(DIRECTORY mock_verbs/include/ DESTINATION include)
  install(EXPORT cqpoll_mock NAMESPACE cqpoll:: FILE mock-targets.cmake DESTINATION ${package_folder})
  # The mock is named by its path, so that it is linked even if another -L comes first.
  cqpoll_install_pkg_config(mock_control "" "\${prefix}/${CQPOLL_MOCK_DIRECTORY}/libibverbs.so -L\${prefix}/${CQPOLL_MOCK_DIRECTORY} \
-Wl,-rpath,\${prefix}/${CQPOLL_MOCK_DIRECTORY} -pthread -ldl")
endif()
if(TARGET cqpoll_urma_on_mock)
  install(TARGETS cqpoll_urma_on_mock LIBRARY DESTINATION ${CQPOLL_MOCK_DIRECTORY})
endif()
if(cqpoll_builds_command)
  install(TARGETS cqpoll EXPORT cqpoll_mock RUNTIME DESTINATION bin)
endif()

file(WRITE ${PROJECT_BINARY_DIR}/package/components.cmake "${component_list}")
write_basic_package_version_file(${PROJECT_BINARY_DIR}/package/cqpoll-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/cqpoll-config.cmake cmake/dependencies.cmake cmake/find_umdk.cmake cmake/mock_test.cmake
              ${PROJECT_BINARY_DIR}/package/components.cmake ${PROJECT_BINARY_DIR}/package/cqpoll-config-version.cmake
        DESTINATION ${package_folder})
