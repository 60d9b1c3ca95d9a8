// The only place in the transport that names the back ends.
#include "transport/backends/providers.h"

#include "transport/backends/rdma/rdma_provider.h"
#include "transport/backends/rdma/urma/urma_loader.h"
#include "transport/backends/rdma/verbs/verbs_port.h"
#include "transport/backends/shm/shm_provider.h"
#include "transport/backends/tcp/tcp_provider.h"

namespace cqpoll::detail {

// The codes travel in hellos, so a released code never changes and is never reused.
Providers all_providers() {
  static constexpr RdmaProvider kVerbs({Backend::verbs, "verbs", BackendCode{1}}, verbs_library);
  static constexpr RdmaProvider kUrma({Backend::urma, "urma", BackendCode{2}}, load_urma_library);
  static constexpr ShmProvider kShm({Backend::shm, "shm", BackendCode{3}, Provider::Reach::this_host});
  static constexpr TcpProvider kTcp({Backend::tcp, "tcp", std::nullopt});
  return {&kVerbs, &kUrma, &kShm, &kTcp};
}

}  // namespace cqpoll::detail
