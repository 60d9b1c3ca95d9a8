#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

struct ibv_cq;

// Controls the mock device from inside a test. Link cqpoll::mock_control; the code under test stays as it is.
namespace cqpoll::mock {

struct FabricOptions {
  // The text of a machine file. Empty: mock0 with one RoCE port, and mockub0 for URMA.
  std::string machine;
  bool strict = true;
  // These two are also taken over from a `cqpoll mock` that runs the test, unless they are set here.
  bool trace = false;
  std::optional<std::uint64_t> chaos_seed;
};

enum class Completions { sends, receives, all };

struct LiveObjects {
  std::size_t contexts = 0;
  std::size_t pds = 0;
  std::size_t mrs = 0;
  std::size_t channels = 0;
  std::size_t cqs = 0;
  std::size_t srqs = 0;
  std::size_t qps = 0;
  std::size_t imports = 0;  // URMA's; its other objects count as their counterparts above
  std::size_t ahs = 0;
  std::size_t mws = 0;
  std::size_t cm_channels = 0;
  std::size_t cm_ids = 0;

  bool operator==(const LiveObjects&) const = default;
};

// A private fabric. While it exists, ibv_get_device_list() lists its devices, in this process and in the children that
// it starts. It changes the environment, so make and destroy it while no other thread reads that. Its other calls are
// safe on any thread. Bad arguments throw std::system_error.
class TestFabric {
 public:
  explicit TestFabric(const FabricOptions& options = {});
  TestFabric(const TestFabric&) = delete;
  TestFabric& operator=(const TestFabric&) = delete;
  ~TestFabric();

  // Arms a fault, written as for `cqpoll mock --fault`. It counts calls and time from now.
  void inject(std::string_view spec);
  // Disarms every fault and ends every outage.
  void heal();
  std::vector<std::string> unfired_faults() const;

  // Completions of that kind that no poll has seen yet stay out of sight, raise no event, and keep their send slots.
  void hold(Completions which);
  void release(Completions which = Completions::all);

  // `hook` runs on the calling thread at the start of each ibv_req_notify_cq() in this process: after the program's
  // last poll, and before the queue is armed. An empty one removes it. urma_rearm_jfc() calls it with null.
  void before_arm(std::function<void(ibv_cq*)> hook);

  // Of all live processes on the fabric.
  LiveObjects live() const;
  // Such as "ibv_reg_mr"; its URMA counterpart is the same count. Refused calls count too.
  std::uint64_t calls(std::string_view verb) const;
  // The sentences of strict mode that no earlier call has returned.
  std::vector<std::string> take_misuses();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace cqpoll::mock
