# Optimising across files again for each test would double the build. The command and the benchmarks are linked so.
add_link_options(-fno-lto)

function(cqpoll_add_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES")
  cqpoll_add_program(${name} SOURCES ${test_SOURCES} LIBRARIES ${test_LIBRARIES} GTest::gtest_main)
  # What they test is optimised in its own target; optimising the tests themselves only slows the build.
  target_compile_options(${name} PRIVATE -O0)
endfunction()

# cqpoll_test_on_mock(NAME [ON what CQPOLL_TEST_PATH is to say] [OPTIONS launcher options...] COMMAND program arguments...)
function(cqpoll_test_on_mock name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "ON" "OPTIONS;COMMAND")
  cqpoll_add_mock_test(NAME ${name} OPTIONS ${test_OPTIONS} COMMAND ${test_COMMAND})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT CQPOLL_TEST_PATH=${test_ON})
endfunction()

add_library(verbs_fixture STATIC conformance/verbs_fixture.cc)
cqpoll_configure(verbs_fixture)
target_compile_options(verbs_fixture PRIVATE -O1)
target_link_libraries(verbs_fixture PUBLIC GTest::gtest)

cqpoll_add_test_program(runtime_test
  SOURCES runtime/poller_group_test.cc runtime/poller_test.cc runtime/scope_test.cc runtime/stats_test.cc
          runtime/verbs_source_test.cc runtime/worker_test.cc
  LIBRARIES verbs_fixture cqpoll::verbs_source)
cqpoll_add_test_program(transport_test
  SOURCES transport/batch_test.cc transport/bundle_test.cc transport/ending_test.cc transport/hello_test.cc
          transport/joining_test.cc transport/memory_test.cc transport/message_test.cc transport/notices_test.cc
          transport/property_test.cc transport/protocol_test.cc transport/stats_test.cc transport/streams_test.cc
          transport/traffic_test.cc
  LIBRARIES verbs_fixture cqpoll::transport PkgConfig::cqpoll_verbs rapidcheck)

# The two programs above run on any device. The other tests need the mock and its launcher.
if(NOT TARGET cqpoll::command)
  add_test(NAME runtime COMMAND runtime_test)
  add_test(NAME transport COMMAND transport_test)
  return()
endif()

cqpoll_add_test_program(conformance_test
  SOURCES
    conformance/cm_test.cc
    conformance/events_test.cc
    conformance/extended_test.cc
    conformance/process_test.cc
    conformance/protection_test.cc
    conformance/resources_test.cc
    conformance/retry_test.cc
    conformance/srq_test.cc
    conformance/state_machine_test.cc
    conformance/transfer_test.cc
    conformance/unreliable_test.cc
    conformance/windows_test.cc
    conformance/work_queue_test.cc
  LIBRARIES verbs_fixture PkgConfig::cqpoll_rdmacm PkgConfig::cqpoll_verbs)
cqpoll_add_test_program(mock_test
  SOURCES mock/bandwidth_test.cc mock/chaos_test.cc mock/control_test.cc mock/diagnosis_test.cc mock/fault_test.cc
          mock/machine_test.cc mock/reply_test.cc mock/sysfs_test.cc mock/vendor_test.cc
  LIBRARIES verbs_fixture cqpoll::mock_control)
cqpoll_add_test_program(cm_faults_test SOURCES mock/cm_faults_test.cc LIBRARIES verbs_fixture cqpoll::mock_control)
add_test(NAME cm_faults COMMAND cm_faults_test)
cqpoll_add_test_program(survivor_test
  SOURCES mock/slow_peer_test.cc mock/survivor_test.cc LIBRARIES verbs_fixture PkgConfig::cqpoll_verbs)
cqpoll_add_program(careless SOURCES mock/careless.cc LIBRARIES PkgConfig::cqpoll_verbs)
cqpoll_add_program(without_cross_process_copies SOURCES mock/without_cross_process_copies.cc)

cqpoll_add_test_program(transport_faults_test
  SOURCES transport/device_faults_test.cc transport/fault_property_test.cc transport/machines_test.cc
          transport/pool_test.cc transport/tcp_test.cc transport/turns_test.cc
  LIBRARIES cqpoll::mock_control cqpoll::transport rapidcheck)
cqpoll_add_test_program(shm_test
  SOURCES shm/bad_peer_test.cc shm/in_place_test.cc shm/setup_test.cc LIBRARIES cqpoll::mock_control cqpoll::transport)
cqpoll_add_test_program(fabric_test
  SOURCES transport/gpu_test.cc transport/on_call_test.cc transport/paths_test.cc transport/rails_test.cc
          transport/vendors_test.cc
  LIBRARIES cqpoll::mock_control cqpoll::transport)
add_library(plugin MODULE lifetime/plugin.cc)
cqpoll_configure(plugin)
target_link_libraries(plugin PRIVATE cqpoll::transport)
target_link_options(plugin PRIVATE LINKER:--exclude-libs,ALL)
add_library(twin_plugin MODULE lifetime/twin_plugin.cc)
cqpoll_configure(twin_plugin)
target_link_libraries(twin_plugin PRIVATE cqpoll::transport)
add_custom_command(TARGET twin_plugin POST_BUILD
                   COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:twin_plugin> $<TARGET_FILE:twin_plugin>.copy)
cqpoll_add_test_program(lifetime_test
  SOURCES lifetime/exit_test.cc lifetime/fork_test.cc lifetime/guest_test.cc lifetime/order_test.cc
  LIBRARIES verbs_fixture cqpoll::mock_control cqpoll::flags cqpoll::verbs_source cqpoll_needs::glog
            PkgConfig::cqpoll_gflags)
target_compile_definitions(lifetime_test PRIVATE
  CQPOLL_PLUGIN="$<TARGET_FILE:plugin>" CQPOLL_TWIN_PLUGIN="$<TARGET_FILE:twin_plugin>")
add_dependencies(lifetime_test plugin twin_plugin)
cqpoll_add_test_program(promises_test
  SOURCES promises/isolation_test.cc promises/linger_test.cc promises/overload_test.cc promises/slow_calls_test.cc
  LIBRARIES cqpoll::mock_control cqpoll::transport ${CMAKE_DL_LIBS})
cqpoll_add_program(random_exit SOURCES lifetime/random_exit.cc LIBRARIES cqpoll::transport)

cqpoll_add_program(one_sided_peer SOURCES two_hosts/one_sided_peer.cc LIBRARIES cqpoll::flags PkgConfig::cqpoll_gflags)
cqpoll_add_program(soak SOURCES soak/peer.cc soak/supervisor.cc LIBRARIES cqpoll::mock_control cqpoll::transport)

cqpoll_add_test_program(urma_test
  SOURCES urma/backend_test.cc urma/cluster_test.cc urma/layout_test.cc urma/setup_test.cc urma/traffic_test.cc
  LIBRARIES cqpoll::mock_control cqpoll::transport cqpoll::urma_source_on_mock)
if(TARGET umdk::urma)
  cqpoll_add_test_program(umdk_layout_test SOURCES urma/layout_test.cc LIBRARIES umdk::urma)
  add_test(NAME umdk_layout COMMAND umdk_layout_test)
endif()

# To keep CI short, the sanitized builds take one seed, which is also their strict run.
set(chaos_seeds 1 2 3)
if(CQPOLL_SANITIZE)
  set(chaos_seeds 4)
endif()
foreach(suite conformance lifetime mock runtime transport)
  cqpoll_test_on_mock(${suite} COMMAND ${suite}_test)
  if(NOT CQPOLL_SANITIZE AND NOT suite MATCHES "lifetime|mock") # each of whose tests has a strict fabric of its own
    cqpoll_test_on_mock(${suite}.strict OPTIONS --strict COMMAND ${suite}_test --gtest_filter=-Misuse*)
  endif()
  foreach(seed IN LISTS chaos_seeds)
    cqpoll_test_on_mock(${suite}.chaos${seed} OPTIONS --strict --chaos=${seed} COMMAND ${suite}_test --gtest_filter=-Misuse*)
  endforeach()
endforeach()

cqpoll_test_on_mock(transport_faults COMMAND transport_faults_test)
cqpoll_test_on_mock(shm ON shm COMMAND shm_test)
cqpoll_test_on_mock(paths COMMAND fabric_test --gtest_filter=-Profile/*:Rails*)
cqpoll_test_on_mock(rails COMMAND fabric_test --gtest_filter=Rails*)
cqpoll_test_on_mock(vendors COMMAND fabric_test --gtest_filter=Profile/*)
cqpoll_test_on_mock(promises COMMAND promises_test)
cqpoll_test_on_mock(promises.tcp ON tcp COMMAND promises_test)
cqpoll_test_on_mock(transport.own ON own OPTIONS --strict --chaos=5 COMMAND transport_test --gtest_filter=-Protocol.*)
add_test(NAME transport.tcp COMMAND transport_test --gtest_filter=-Protocol.*)
set_tests_properties(transport.tcp PROPERTIES ENVIRONMENT CQPOLL_TEST_PATH=tcp)
add_test(NAME transport.shm COMMAND transport_test --gtest_filter=-Protocol.*)
set_tests_properties(transport.shm PROPERTIES ENVIRONMENT CQPOLL_TEST_PATH=shm)

# Left out on URMA: Protocol, whose peer is written in verbs, and children that use the device after a fork.
set(fresh_children "*.FreshRuntime*:*.WithForkSafety*:*.LivingChild*")
cqpoll_test_on_mock(urma COMMAND urma_test)
cqpoll_test_on_mock(urma.transport.chaos ON urma OPTIONS --strict --chaos=6 COMMAND transport_test --gtest_filter=-Protocol.*)
cqpoll_test_on_mock(urma.transport.rm ON urma OPTIONS --strict --chaos=7 --machine=${CMAKE_CURRENT_SOURCE_DIR}/urma/rm.ini
                    COMMAND transport_test --gtest_filter=-Protocol.*)
cqpoll_test_on_mock(urma.lifetime.chaos ON urma OPTIONS --strict --chaos=8 COMMAND lifetime_test --gtest_filter=-${fresh_children})
cqpoll_test_on_mock(urma.faults ON urma COMMAND transport_faults_test --gtest_filter=DeviceFaults*:Property.*)
if(NOT CQPOLL_SANITIZE)
  set(need_device_calls "*.*DestroyingDeviceObjects*:*.StopFlushesEveryQueuePair*")
  cqpoll_test_on_mock(promises.own ON own OPTIONS --chaos=10 COMMAND promises_test)
  cqpoll_test_on_mock(rails.own ON own COMMAND fabric_test --gtest_filter=Rails*)
  cqpoll_test_on_mock(urma.rails ON urma COMMAND fabric_test --gtest_filter=Rails*)
  cqpoll_test_on_mock(promises.shm ON shm COMMAND promises_test)
  cqpoll_test_on_mock(lifetime.shm ON shm COMMAND lifetime_test --gtest_filter=-${need_device_calls})
  cqpoll_test_on_mock(urma.promises ON urma OPTIONS --chaos=11 COMMAND promises_test)
  cqpoll_test_on_mock(urma.transport ON urma COMMAND transport_test --gtest_filter=-Protocol.*)
  # One waiting mode of the transport's tests under each profile. tools/test-vendors.sh runs all the suites there.
  foreach(vendor mlx5 bnxt_re irdma hns erdma)
    cqpoll_test_on_mock(vendor.${vendor} OPTIONS --strict --vendor=${vendor} COMMAND transport_test --gtest_filter=*/Event)
  endforeach()
  cqpoll_test_on_mock(vendor.udma ON urma OPTIONS --strict --vendor=udma COMMAND transport_test --gtest_filter=*/Event)
  cqpoll_test_on_mock(urma.lifetime ON urma COMMAND lifetime_test --gtest_filter=-${fresh_children})
endif()

cqpoll_test_on_mock(survivor COMMAND survivor_test --gtest_filter=-OnTheAgentPath.*)
cqpoll_test_on_mock(survivor.agent OPTIONS --copy=agent COMMAND survivor_test --gtest_filter=OnTheAgentPath.*:*/LargeSend)
cqpoll_test_on_mock(conformance.kernel OPTIONS --copy=kernel COMMAND conformance_test)
cqpoll_test_on_mock(conformance.agent OPTIONS --copy=agent COMMAND conformance_test --gtest_filter=-*.StoppedPeerIs*)

# A sanitizer allocates and makes system calls of its own.
if(NOT CQPOLL_SANITIZE)
  cqpoll_add_test_program(hot_path_test SOURCES transport/hot_path_test.cc LIBRARIES cqpoll::transport)
  cqpoll_test_on_mock(hot_path COMMAND hot_path_test)
  cqpoll_test_on_mock(hot_path.shm ON shm COMMAND hot_path_test)
  cqpoll_test_on_mock(urma.hot_path ON urma COMMAND hot_path_test)
endif()

if(NOT CQPOLL_SANITIZE) # too slow there
  cqpoll_add_test_program(limits_test SOURCES mock/limits_test.cc LIBRARIES verbs_fixture cqpoll::mock_control)
  cqpoll_test_on_mock(limits COMMAND limits_test)
endif()

include(adapters/adapters.cmake)
if(TARGET mirror_proto)
  include(grpc/grpc.cmake)
endif()

cqpoll_test_on_mock(example.echo COMMAND example_echo)
cqpoll_test_on_mock(example.echo_test COMMAND example_echo_test)
cqpoll_test_on_mock(example.kv_cache OPTIONS --strict --machine=${PROJECT_SOURCE_DIR}/examples/rails.ini --fault=blackhole:rail0,nth=500
                    COMMAND example_kv_cache --urma_device=all)
cqpoll_test_on_mock(example.lifetimes COMMAND example_lifetimes)
cqpoll_test_on_mock(example.one_sided COMMAND example_one_sided)
cqpoll_test_on_mock(example.own_cq COMMAND example_own_cq)
cqpoll_test_on_mock(example.own_jfc OPTIONS --strict COMMAND example_own_jfc)
cqpoll_test_on_mock(example.tutorial OPTIONS --strict COMMAND example_tutorial 84 4294967295 4294967291 ten)
cqpoll_test_on_mock(example.tutorial_test COMMAND example_tutorial_test)
cqpoll_test_on_mock(bench.raw_verbs_echo COMMAND raw_verbs_echo 0.1)
cqpoll_test_on_mock(bench.echo_one_thread COMMAND echo_one_thread 100)

add_test(NAME example.in_place COMMAND example_in_place)
add_test(NAME example.lost_wakeup COMMAND lost_wakeup_test)

if(NOT CQPOLL_SANITIZE) # they cannot load a sanitized mock
  set(topics_of_others loading other_programs pyverbs sysfs)
  set(topics_of_source layers scripts) # no build changes these
endif()
foreach(topic ${adapter_topics} ${topics_of_others} ${topics_of_source} command_line docs doctor fabric instruments mock_command model perf_batches perf_command random_exits shm_commands urma_module)
  add_test(NAME ${topic} COMMAND Python3::Interpreter -B -m unittest test_${topic}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/tools)
  set_tests_properties(${topic} PROPERTIES
    ENVIRONMENT "CQPOLL_BIN=${PROJECT_BINARY_DIR}/bin;CQPOLL_SANITIZE=${CQPOLL_SANITIZE};CQPOLL_SYSTEM_VERBS=${CQPOLL_SYSTEM_VERBS};CQPOLL_GRPCURL=${CQPOLL_GRPCURL}")
endforeach()

add_subdirectory(fuzz)
