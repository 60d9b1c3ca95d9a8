#include "mock_verbs/engine/memory_windows.h"

#include "mock_verbs/fabric/text.h"

namespace cqpoll::mock {
namespace {

std::uint32_t index_of_key(std::uint32_t key) { return key >> kKeyGenerationBits; }

}  // namespace

std::uint32_t MemoryWindows::add(std::uint32_t pd, ibv_mw_type type) {
  RegionTable& regions = node_.regions();
  std::uint32_t name = regions.reserve();
  // The program chooses the low byte of each key, and no key may be 0. So a window cannot use record 0.
  if (index_of_key(name) == 0) {
    const std::uint32_t unusable = name;
    name = regions.reserve();
    regions.remove(unusable);
  }
  const std::lock_guard lock(mutex_);
  by_index_[index_of_key(name)] = {pd, type};
  return name;
}

void MemoryWindows::remove(std::uint32_t name) {
  const std::lock_guard lock(mutex_);
  const std::uint32_t last_key = node_.arena().regions.place_of(name).key.load();
  unbind(name);
  by_index_.erase(index_of_key(name));
  node_.regions().remove(last_key != 0 ? last_key : name);
}

void MemoryWindows::revoke_region(std::uint32_t key) {
  const std::lock_guard lock(mutex_);
  for (const auto& [index, window] : by_index_) {
    if (window.region_key == key && node_.arena().regions.records[index].key.load() != 0) {
      refuse(EBUSY, "a memory window is still bound to it");
    }
  }
  node_.regions().revoke(key);
}

ibv_wc_status MemoryWindows::execute(const ibv_send_wr& request, std::uint32_t pd, std::uint32_t qpn) {
  const std::lock_guard lock(mutex_);
  const char* broken_rule =
      request.opcode == IBV_WR_BIND_MW ? bind(request, pd, qpn) : invalidate(request.invalidate_rkey, pd);
  if (broken_rule == nullptr) return IBV_WC_SUCCESS;
  node_.fabric().launch_state().report_misuse("ibv_post_send on QP " + hex(qpn) + ": wr_id " +
                                              std::to_string(request.wr_id) + " fails, as " + broken_rule);
  return IBV_WC_MW_BIND_ERR;
}

// bind() and invalidate() return the rule that the request breaks, or null if the request succeeds.
const char* MemoryWindows::bind(const ibv_send_wr& request, std::uint32_t pd, std::uint32_t qpn) {
  const ibv_mw_bind_info& wanted = request.bind_mw.bind_info;
  const std::uint32_t index = index_of_key(request.bind_mw.mw->handle);
  const auto found = by_index_.find(index);
  if (found == by_index_.end() || found->second.pd != pd) return "it names no live window of the queue pair's PD";
  Window& window = found->second;
  RegionRecord& record = node_.arena().regions.records[index];
  const std::uint32_t key = index << kKeyGenerationBits | (request.bind_mw.rkey & 0xff);
  const bool is_type_2 = window.type == IBV_MW_TYPE_2;
  const bool is_zero_based = (wanted.mw_access_flags & IBV_ACCESS_ZERO_BASED) != 0;
  if (is_type_2 && record.key.load() != 0) return "a type 2 window must be invalidated before it is bound again";
  if (is_type_2 ? wanted.length == 0 : is_zero_based) {
    return "only type 1 windows may be empty, and only type 2 zero-based";
  }
  if (wanted.length == 0) {
    unbind(key);
    return nullptr;
  }

  const bool writes = (wanted.mw_access_flags & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0;
  const RegionRecord* region = node_.arena().regions.find(wanted.mr->lkey, wanted.addr, wanted.length);
  if (region == nullptr || !region->allows(pd, IBV_ACCESS_MW_BIND | (writes ? IBV_ACCESS_LOCAL_WRITE : 0))) {
    return "a window needs a region of its PD that holds it, with IBV_ACCESS_MW_BIND and, for writes, LOCAL_WRITE";
  }
  unbind(key);
  window.region_key = wanted.mr->lkey;
  record.pd = pd;
  record.access = wanted.mw_access_flags & kRemoteRights;
  record.iova = is_zero_based ? 0 : wanted.addr;
  record.length = wanted.length;
  record.address = reinterpret_cast<std::uintptr_t>(region->translate(wanted.addr));
  record.qpn = is_type_2 ? qpn : 0;
  record.key.store(key);
  return nullptr;
}

const char* MemoryWindows::invalidate(std::uint32_t key, std::uint32_t pd) {
  const auto found = by_index_.find(index_of_key(key));
  if (found == by_index_.end() || found->second.pd != pd || found->second.type != IBV_MW_TYPE_2) {
    return "only a type 2 window of the queue pair's PD can be invalidated";
  }
  const std::uint32_t current = node_.arena().regions.place_of(key).key.load();
  if (current != 0 && current != key) return "the window is bound under another key";
  unbind(key);
  return nullptr;
}

void MemoryWindows::unbind(std::uint32_t key) {
  node_.arena().regions.place_of(key).key.store(0);
  node_.wait_for_requesters();
}

}  // namespace cqpoll::mock
