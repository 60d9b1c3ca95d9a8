#include "transport/backend_api/link.h"

namespace cqpoll::detail {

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
