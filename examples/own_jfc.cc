// A program with a JFC of its own, drained by a pinned poller. It moves a jetty to the error state, and waits for the
// marker.
#include <cstdio>
#include <future>

#include "cqpoll/poller_group.h"
#include "cqpoll/urma_source.h"

namespace {

void await_flush(urma_jfc_t* jfc, urma_jetty_t* jetty) {
  std::promise<void> flushed;
  const cqpoll::PollerGroup group;
  const auto on_records = [&](std::span<const urma_cr_t> records) {
    for (const urma_cr_t& record : records) {
      if (record.status == URMA_CR_WR_FLUSH_ERR_DONE) flushed.set_value();
    }
  };
  const cqpoll::Registration registration = group.pollers()[0].add(cqpoll::make_urma_source(jfc, on_records));

  urma_jetty_attr_t change{.mask = JETTY_STATE, .state = URMA_JETTY_STATE_ERROR};
  urma_modify_jetty(jetty, &change);
  flushed.get_future().wait();
}

template <class Object, class Delete>
auto owned(Object* object, Delete destroy) {
  if (object == nullptr) throw std::runtime_error("a URMA call failed; with no hardware, run this under `cqpoll mock`");
  return std::unique_ptr<Object, Delete>(object, destroy);
}

}  // namespace

int main() try {
  urma_init(nullptr);
  int device_count = 0;
  urma_device_t* device = *owned(urma_get_device_list(&device_count), urma_free_device_list);
  std::uint32_t eid_count = 0;
  const std::uint32_t eid_index = owned(urma_get_eid_list(device, &eid_count), urma_free_eid_list)->eid_index;
  urma_device_attr_t attributes{};
  urma_query_device(device, &attributes);
  std::uint8_t priority = 0;
  while (priority < 15 && attributes.dev_cap.priority_info[priority].tp_type.value == 0) ++priority;

  const auto context = owned(urma_create_context(device, eid_index), urma_delete_context);
  const auto jfce = owned(urma_create_jfce(context.get()), urma_delete_jfce);
  urma_jfc_cfg_t completions{.depth = 16, .jfce = jfce.get()};
  const auto jfc = owned(urma_create_jfc(context.get(), &completions), urma_delete_jfc);
  urma_jfr_cfg_t receives{.depth = 4, .trans_mode = URMA_TM_RM, .max_sge = 1, .jfc = jfc.get()};
  const auto jfr = owned(urma_create_jfr(context.get(), &receives), urma_delete_jfr);
  urma_jetty_cfg_t wanted{
      .jfs_cfg = {.depth = 4, .trans_mode = URMA_TM_RM, .priority = priority, .max_sge = 1, .jfc = jfc.get()}};
  wanted.flag.bs.share_jfr = 1;
  wanted.shared.jfr = jfr.get();
  const auto jetty = owned(urma_create_jetty(context.get(), &wanted), urma_delete_jetty);

  await_flush(jfc.get(), jetty.get());
  std::printf("the poller saw the flush end on %s\n", device->name);
} catch (const std::exception& error) {
  std::fprintf(stderr, "own_jfc: %s\n", error.what());
  return 1;
}
