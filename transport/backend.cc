#include "transport/backend.h"

#include "transport/verbs/verbs_device.h"

namespace cqpoll::detail {

std::shared_ptr<Device> open_device(const TransportOptions& options) {
  if (options.backend == Backend::automatic || options.backend == Backend::verbs) {
    return std::make_shared<VerbsDevice>(options);
  }
  throw Error(Errc::no_device,
              "this build has no " + std::string(name_of(options.backend)) + " back end; choose auto or verbs");
}

std::string_view name_of(Backend backend) noexcept {
  switch (backend) {
    case Backend::automatic: return "auto";
    case Backend::verbs: return "verbs";
    case Backend::urma: return "urma";
    case Backend::tcp: return "tcp";
  }
  return "unknown";
}

}  // namespace cqpoll::detail
