// The library's own contexts.
#include <pthread.h>

#include "mock_verbs/cm/objects.h"
#include "mock_verbs/verbs/objects.h"

namespace cqpoll::mock::cm {
namespace {

// What the library keeps is no leak of the program's.
std::atomic<std::uint32_t>& count_of(ibv_context* context, Object kind) {
  Node& node = verbs::own(context).node();
  return node.fabric().slot(node.slot()).live_objects[static_cast<std::size_t>(kind)];
}

}  // namespace

Library& Library::current() {
  // Never destroyed: programs make calls from their own exit handlers.
  static constinit std::mutex mutex;
  static auto& libraries = *new std::list<Library>;
  const std::shared_ptr<Fabric> fabric = current_fabric();
  // After the registry's, so that a fork takes the two locks in the order in which they are held.
  [[maybe_unused]] static const int across_forks =
      ::pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  const std::lock_guard lock(mutex);
  for (auto each = libraries.begin(); each != libraries.end();) {
    Node& node = each->home().node();
    if (!node.is_inherited() && &node.fabric() == fabric.get()) return *each;
    const bool is_unused = !node.is_inherited() && each->channels.size() == 0 && each->ids.size() == 0;
    each = is_unused ? libraries.erase(each) : std::next(each);
  }
  return libraries.emplace_back();
}

Library::Library() {
  for (std::uint32_t device = 0; device < kMaxDevices && held_.empty(); ++device) context_of(device);
  if (held_.empty()) refuse(ENODEV, "no device can be opened");
  home_ = &verbs::own(held_.front().context);
  const auto control = lock();
  exchange.emplace(home_->node());
}

Library::~Library() {
  {
    const auto control = lock();
    exchange.reset();
  }
  for (const Held& each : held_) {
    ++count_of(each.context, Object::context);
    if (each.pd != nullptr) {
      ++count_of(each.context, Object::pd);
      ibv_dealloc_pd(each.pd);
    }
    ibv_close_device(each.context);
  }
}

ibv_context* Library::context_of(std::uint32_t device) {
  const std::lock_guard lock(mutex_);
  for (const Held& each : held_) {
    const Context& engine = *verbs::own(each.context).engine;
    if (engine.device() == device && !engine.is_removed()) return each.context;
  }
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv_get_device_list(nullptr), ibv_free_device_list);
  for (ibv_device** each = list.get(); each != nullptr && *each != nullptr; ++each) {
    ibv_context* context = verbs::own(*each).index == device ? ibv_open_device(*each) : nullptr;
    if (context == nullptr) continue;
    --count_of(context, Object::context);
    return held_.emplace_back(Held{context}).context;
  }
  errno = ENODEV;
  return nullptr;
}

ibv_pd* Library::default_pd_of(ibv_context* context) {
  const std::lock_guard lock(mutex_);
  Held& held = *std::ranges::find(held_, context, &Held::context);
  if (held.pd == nullptr) {
    held.pd = made(ibv_alloc_pd(context), "ibv_alloc_pd");
    --count_of(context, Object::pd);
  }
  return held.pd;
}

}  // namespace cqpoll::mock::cm

using namespace cqpoll::mock;

ibv_context** rdma_get_devices(int* num_devices) {
  ibv_context** list = nullptr;
  int count = 0;
  Call(Verb::open_device, Dialect::verbs, nullptr, "").run([&] {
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
