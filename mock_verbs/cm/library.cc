#include "mock_verbs/cm/library.h"

#include <pthread.h>

#include <list>
#include <mutex>

#include "mock_verbs/front/call.h"

namespace cqpoll::mock::cm {

Library& Library::current() {
  // The list is never destroyed, because programs call librdmacm from their own exit handlers.
  static constinit std::mutex mutex;
  static auto& libraries = *new std::list<Library>;
  const std::shared_ptr<Fabric> fabric = current_fabric();
  // These fork handlers are registered after the registry's handlers, which current_fabric() has just installed. A fork
  // therefore takes the two locks in the same order as other code does.
  [[maybe_unused]] static const int across_forks =
      ::pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  const std::lock_guard lock(mutex);
  for (auto each = libraries.begin(); each != libraries.end();) {
    Node& node = each->first_device().node();
    if (!node.is_inherited() && &node.fabric() == fabric.get()) return *each;
    const bool is_unused = !node.is_inherited() && each->channels.size() == 0 && each->ids.size() == 0;
    each = is_unused ? libraries.erase(each) : std::next(each);
  }
  return libraries.emplace_back();
}

}  // namespace cqpoll::mock::cm

using namespace cqpoll::mock;

ibv_context** rdma_get_devices(int* num_devices) {
  ibv_context** list = nullptr;
  int count = 0;
  Call(Verb::open_device, Api::verbs, nullptr, "").run([&] {
    cm::Library& library = cm::Library::current();
    list = new ibv_context* [kMaxDevices + 1] {};
    for (std::uint32_t device = 0; device < kMaxDevices; ++device) {
      if (ibv_context* context = library.context_of(device)) list[count++] = context;
    }
  });
  if (num_devices != nullptr) *num_devices = count;
  return list;
}

void rdma_free_devices(ibv_context** list) { delete[] list; }
