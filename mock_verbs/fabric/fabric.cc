#include "mock_verbs/fabric/fabric.h"

#include <new>

namespace cqpoll::mock {
namespace {

constexpr off_t kFileBytes = off_t{kProcessSlots} * off_t{kArenaBytes};

}  // namespace

SharedFile Fabric::create_file(const Machine& machine) {
  SharedFile file = SharedFile::create("cqpoll-mock-fabric", kFileBytes);
  const Mapping memory = file.map(0, sizeof(FabricHeader));
  (new (memory.get()) FabricHeader)->machine = machine;
  return file;
}

std::shared_ptr<Fabric> Fabric::begin(SharedFile file, const Settings& settings) {
  auto fabric =
      std::make_shared<Fabric>(std::move(file), SharedFile::create("cqpoll-mock-launch", sizeof(LaunchState)));
  new (fabric->launch_state_.get()) LaunchState(settings);
  return fabric;
}

std::shared_ptr<Fabric> Fabric::open(const std::string& locator) {
  SharedFile file = SharedFile::open(locator, kFileBytes);
  return std::make_shared<Fabric>(std::move(file),
                                  SharedFile::open(locator.substr(locator.find(',') + 1), sizeof(LaunchState)));
}

Fabric::Fabric(SharedFile file, SharedFile launch_file)
    : file_(std::move(file)),
      launch_file_(std::move(launch_file)),
      header_(file_.map(0, sizeof(FabricHeader))),
      launch_state_(launch_file_.map(0, sizeof(LaunchState))) {
  if (header().magic != FabricHeader::kMagic) {
    refuse(EPROTO, "the mock fabric was made by another version of cqpoll; use one version throughout");
  }
}

void Fabric::notify_all(Topic topic) const {
  for (ProcessSlot& each : header().slots) {
    if (ProcessSlot::is_alive(each.incarnation.load())) each.notify(topic);
  }
}

}  // namespace cqpoll::mock
