// liburma 26.06 exports these functions, but the mock does not support them. They are here so that its programs load.
#include "mock_verbs/front/unsupported.h"

#include <urma_api.h>

#define FAILS(name) CQPOLL_UNSUPPORTED(urma_status_t, urma_##name, URMA_FAIL)
#define GIVES_NULL(name) CQPOLL_RETURNS_NULL(urma_##name)
#define GIVES_MINUS_ONE(name) CQPOLL_RETURNS_MINUS_ONE(urma_##name)
#define DOES_NOTHING(name) CQPOLL_UNSUPPORTED(int, urma_##name, 0)

// clang-format off
FAILS(ack_notify) FAILS(active_jetty) FAILS(active_jfc) FAILS(active_jfr) FAILS(active_jfs) FAILS(advise_jetty)
FAILS(advise_jfr) FAILS(advise_jfr_async) FAILS(alloc_jetty) FAILS(alloc_jfc) FAILS(alloc_jfr) FAILS(alloc_jfs)
FAILS(bind_jetty_async) FAILS(bind_jetty_ex) FAILS(deactive_jetty) FAILS(deactive_jfc) FAILS(deactive_jfr)
FAILS(deactive_jfs) FAILS(delete_jetty_batch) FAILS(delete_jetty_grp) FAILS(delete_jfc_batch) FAILS(delete_jfr_batch)
FAILS(delete_jfs) FAILS(delete_jfs_batch) FAILS(delete_notifier) FAILS(free_jetty) FAILS(free_jfc) FAILS(free_jfr)
FAILS(free_jfs) FAILS(free_token_id) FAILS(get_dmac) FAILS(get_eid_by_ip) FAILS(get_ip_by_eid) FAILS(get_jetty_opt)
FAILS(get_jfc_opt) FAILS(get_jfr_opt) FAILS(get_jfs_opt) FAILS(get_perf_info) FAILS(get_rjetty) FAILS(get_seg_ctx)
FAILS(get_smac) FAILS(get_tp_attr) FAILS(get_tp_list) FAILS(get_uasid) FAILS(modify_jfc) FAILS(modify_jfs)
FAILS(post_jfs_wr) FAILS(query_jetty) FAILS(query_jfr) FAILS(query_jfs) FAILS(read) FAILS(recv) FAILS(send)
FAILS(set_context_opt) FAILS(set_jetty_opt) FAILS(set_jfc_opt) FAILS(set_jfr_opt) FAILS(set_jfs_opt) FAILS(set_tp_attr)
FAILS(start_perf) FAILS(stop_perf) FAILS(unadvise_jetty) FAILS(unadvise_jfr) FAILS(unbind_jetty_async)
FAILS(unimport_jetty_async) FAILS(unimport_jfr) FAILS(write)

GIVES_NULL(alloc_token_id) GIVES_NULL(alloc_token_id_ex) GIVES_NULL(create_jetty_grp) GIVES_NULL(create_jfs)
GIVES_NULL(create_notifier) GIVES_NULL(get_device_by_eid) GIVES_NULL(get_net_addr_list) GIVES_NULL(import_jetty_async)
GIVES_NULL(import_jetty_ex) GIVES_NULL(import_jfr) GIVES_NULL(import_jfr_ex)

GIVES_MINUS_ONE(flush_jfs) GIVES_MINUS_ONE(get_tpn) GIVES_MINUS_ONE(modify_tp) GIVES_MINUS_ONE(wait_notify)

DOES_NOTHING(free_net_addr_list) DOES_NOTHING(put_rjetty) DOES_NOTHING(put_seg_ctx)

// The mock writes no log, so programs may set one up as they like.
DOES_NOTHING(log_get_level) DOES_NOTHING(log_set_level) DOES_NOTHING(log_set_thread_tag)
DOES_NOTHING(register_loc_log_func) DOES_NOTHING(register_log_func) DOES_NOTHING(unregister_log_func)
CQPOLL_UNSUPPORTED(const char*, urma_log_get_thread_tag, "")
    // clang-format on
