#include "mock_verbs/front/tracked.h"

namespace cqpoll::mock {
namespace {

std::atomic<std::uint32_t>& open_contexts(Node& node) {
  return node.fabric().slot(node.slot()).live_objects[static_cast<std::size_t>(Object::context)];
}

}  // namespace

void OpenDevice::open(const ListedDevice& device, const char* device_name) {
  std::shared_ptr<Node> joined = node_for(device);
  node_ = joined.get();
  engine.emplace(std::move(joined), device.index);
  name = device_name;
  open_device = this;
  fabric = device.fabric;
  api = engine->api();
  instrumented = node().fabric().settings().instrumented;
  ++open_contexts(node());
  node().fabric().launch_state().has_opened_device.store(true);
}

void OpenDevice::close() {
  --open_contexts(node());
  destroyed.store(true);
  engine.reset();
}

}  // namespace cqpoll::mock
