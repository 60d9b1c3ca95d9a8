#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <list>
#include <mutex>
#include <optional>

#include "mock_verbs/engine/cm_dispatcher.h"
#include "mock_verbs/front/call.h"

namespace cqpoll::mock::cm {

// The state that the channels and ids of a Library share: the contexts and default PDs that librdmacm opens for itself,
// and the engine's connection manager. It exists only as the base of a Library.
class LibraryCore {
 public:
  // The first context that the library opened. Channels and ids are counted and traced as objects of this context.
  OpenDevice& first_device() { return *first_device_; }
  // Takes the node's control lock.
  std::unique_lock<std::mutex> lock() { return lock_control_to_destroy(*first_device_); }

  // Any thread may call these two, but not with the control lock held. The library owns what they return.
  // context_of() returns null for a device that cannot be opened at present.
  ibv_context* context_of(std::uint32_t device);
  ibv_pd* default_pd_of(ibv_context* context);

  std::optional<CmDispatcher> dispatcher;  // The control lock guards the dispatcher.

 protected:
  // Throws ENODEV if no device can be opened.
  LibraryCore();
  ~LibraryCore();

 private:
  struct DeviceHandles {
    ibv_context* context = nullptr;
    ibv_pd* pd = nullptr;
  };

  std::mutex mutex_;
  std::list<DeviceHandles> devices_;
  OpenDevice* first_device_ = nullptr;
};

}  // namespace cqpoll::mock::cm
