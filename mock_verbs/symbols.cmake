# Writes the mock's version script, and the list of the private functions that vendor libraries import from libibverbs.
#
# A vendor library asks for the version IBVERBS_PRIVATE_N of its own rdma-core, which need not be the installed one. So
# the mock has an empty version for every N, and exports the private functions with no version, which satisfies any.

# These are the private functions of rdma-core 22 to 65.
set(private_names
  advise_mr alloc_dm alloc_dmah alloc_mw alloc_pd attach_mcast close_xrcd create_ah create_comp_cntr create_counters
  create_cq create_cq_ex create_cq_ex2 create_flow create_flow_action_esp create_qp create_qp_ex create_qp_ex2
  create_rwq_ind_table create_srq create_srq_ex create_wq dealloc_mw dealloc_pd dereg_mr destroy_ah destroy_comp_cntr
  destroy_counters destroy_cq destroy_flow destroy_flow_action destroy_qp destroy_rwq_ind_table destroy_srq destroy_wq
  detach_mcast export_dmabuf_fd free_dm free_dmah get_context inc_comp_cntr inc_err_comp_cntr modify_cq
  modify_flow_action_esp modify_qp modify_qp_ex modify_srq modify_wq open_qp open_xrcd poll_cq post_recv post_send
  post_srq_recv qp_attach_comp_cntr query_comp_cntr_caps query_context query_device query_device_any query_device_ex
  query_mr query_port query_port_speed query_qp query_srq read_comp_cntr read_counters read_err_comp_cntr reg_dm_mr
  reg_dmabuf_mr reg_mr reg_mr_ex req_notify_cq rereg_mr resize_cq set_comp_cntr set_err_comp_cntr)
list(TRANSFORM private_names PREPEND ibv_cmd_)
list(APPEND private_names
  __ioctl_final_num_attrs __verbs_log _verbs_init_and_alloc_context execute_ioctl ibv_dmabuf_heap_alloc
  ibv_dmabuf_heap_cc_shared_init ibv_dmabuf_heap_destroy ibv_dmabuf_heap_free ibv_get_fw_ver ibv_read_ibdev_sysfs_file
  ibv_wr_opcode_str verbs_init_cq verbs_open_device verbs_set_ops verbs_uninit_context)

set(private_versions "")
foreach(number RANGE 22 99)
  string(APPEND private_versions "IBVERBS_PRIVATE_${number} {};\n")
  list(APPEND private_names verbs_register_driver_${number})
endforeach()

# The installed library may be newer than that list.
find_library(CQPOLL_SYSTEM_VERBS ibverbs HINTS ${cqpoll_verbs_LIBRARY_DIRS} REQUIRED)
execute_process(COMMAND ${CMAKE_NM} -D --defined-only ${CQPOLL_SYSTEM_VERBS} OUTPUT_VARIABLE exports COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [a-z0-9_]+@@IBVERBS_PRIVATE_[0-9]+" exports "${exports}")
list(TRANSFORM exports STRIP)
list(TRANSFORM exports REPLACE "@@.+" "" OUTPUT_VARIABLE installed_names)
list(APPEND private_names ${installed_names})
list(REMOVE_DUPLICATES private_names)
list(REMOVE_ITEM private_names ibv_query_gid_type verbs_allow_disassociate_destroy) # These have definitions of their own.

# Unlike the loader, the linker wants the very version. These aliases let a program link the installed vendor libraries.
set(aliases "")
foreach(export IN LISTS exports)
  string(REGEX REPLACE "(.+)@@(.+)" "\"\\1@\\2\" = \\1;\n" alias ${export})
  string(APPEND aliases "${alias}")
endforeach()
file(CONFIGURE OUTPUT generated/aliases.ld CONTENT "@aliases@" @ONLY)

set(definitions "")
foreach(name IN LISTS private_names)
  if(name MATCHES "(alloc_context|open_device|heap_alloc|shared_init|_str)$")
    string(APPEND definitions "CQPOLL_RETURNS_NULL(${name})\n")
  else()
    string(APPEND definitions "CQPOLL_RETURNS_ERRNO(${name})\n")
  endif()
endforeach()

file(CONFIGURE OUTPUT generated/provider_symbols.inc CONTENT "${definitions}")
configure_file(symbols.map.in generated/symbols.map @ONLY)
