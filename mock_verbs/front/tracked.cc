#include "mock_verbs/front/tracked.h"

namespace cqpoll::mock {
namespace {

std::atomic<std::uint32_t>& open_contexts(Node& node) {
  return node.fabric().slot(node.slot()).live_objects[static_cast<std::size_t>(Object::context)];
}

}  // namespace

void OpenDevice::open(const ListedDevice& device, const char* device_name) {
  engine.emplace(node_for(device), device.index);
  name = device_name;
  home = this;
  fabric = device.fabric;
  dialect = engine->dialect();
  watched = node().fabric().settings().watched;
  ++open_contexts(node());
}

void OpenDevice::close() {
  --open_contexts(node());
  destroyed.store(true);
  engine.reset();
}

}  // namespace cqpoll::mock
