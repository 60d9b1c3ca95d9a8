#include "mock_verbs/cm/library_core.h"

#include <algorithm>

#include "mock_verbs/cm/calls.h"
#include "mock_verbs/verbs/objects.h"

namespace cqpoll::mock::cm {
namespace {

// Returns the process's count of live objects of one kind. The library subtracts its own contexts and PDs from the
// count, so that they are not reported as leaks of the program.
std::atomic<std::uint32_t>& count_of(ibv_context* context, Object kind) {
  Node& node = verbs::to_mock(context).node();
  return node.fabric().slot(node.slot()).live_objects[static_cast<std::size_t>(kind)];
}

}  // namespace

LibraryCore::LibraryCore() {
  for (std::uint32_t device = 0; device < kMaxDevices && devices_.empty(); ++device) context_of(device);
  if (devices_.empty()) refuse(ENODEV, "no device can be opened");
  first_device_ = &verbs::to_mock(devices_.front().context);
  const auto control = lock();
  dispatcher.emplace(first_device_->node());
}

LibraryCore::~LibraryCore() {
  {
    const auto control = lock();
    dispatcher.reset();
  }
  for (const DeviceHandles& each : devices_) {
    ++count_of(each.context, Object::context);
    if (each.pd != nullptr) {
      ++count_of(each.context, Object::pd);
      ibv_dealloc_pd(each.pd);
    }
    ibv_close_device(each.context);
  }
}

ibv_context* LibraryCore::context_of(std::uint32_t device) {
  const std::lock_guard lock(mutex_);
  for (const DeviceHandles& each : devices_) {
    const Context& engine = *verbs::to_mock(each.context).engine;
    if (engine.device() == device && !engine.is_removed()) return each.context;
  }
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv_get_device_list(nullptr), ibv_free_device_list);
  for (ibv_device** each = list.get(); each != nullptr && *each != nullptr; ++each) {
    ibv_context* context = verbs::to_mock(*each).index == device ? ibv_open_device(*each) : nullptr;
    if (context == nullptr) continue;
    --count_of(context, Object::context);
    return devices_.emplace_back(DeviceHandles{context}).context;
  }
  errno = ENODEV;
  return nullptr;
}

ibv_pd* LibraryCore::default_pd_of(ibv_context* context) {
  const std::lock_guard lock(mutex_);
  DeviceHandles& handles = *std::ranges::find(devices_, context, &DeviceHandles::context);
  if (handles.pd == nullptr) {
    handles.pd = check_created(ibv_alloc_pd(context), "ibv_alloc_pd");
    --count_of(context, Object::pd);
  }
  return handles.pd;
}

}  // namespace cqpoll::mock::cm
