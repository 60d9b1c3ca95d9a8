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

// Controls the mock device from inside a test. Link the test with cqpoll::mock_control. The code under test needs no
// change.
namespace cqpoll::mock {

struct FabricOptions {
  // The text of a machine file. If the text is empty, the machine has mock0, with one RoCE port, and mockub0, for URMA.
  // If the test runs under `cqpoll mock --vendor`, the devices that name no vendor keep their names and get that
  // profile.
  std::string machine;
  bool strict = true;
  // If the test runs under `cqpoll mock`, `trace` and `chaos_seed` are inherited from that launch, unless they are set
  // here.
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
  std::size_t imports = 0;  // Imported URMA jetties and segments. Other URMA objects count as their verbs counterparts.
  std::size_t ahs = 0;
  std::size_t mws = 0;
  std::size_t cm_channels = 0;
  std::size_t cm_ids = 0;

  bool operator==(const LiveObjects&) const = default;
};

// A private fabric. While the TestFabric exists, ibv_get_device_list() lists the fabric's devices, both in this process
// and in the children that this process starts.
//
// The constructor and the destructor change the environment, so run them while no other thread reads the environment.
// Any thread may call the other functions. A bad argument throws std::system_error.
class TestFabric {
 public:
  explicit TestFabric(const FabricOptions& options = {});
  TestFabric(const TestFabric&) = delete;
  TestFabric& operator=(const TestFabric&) = delete;
  ~TestFabric();

  // Arms a fault. `spec` has the same syntax as for `cqpoll mock --fault`. The fault counts calls and time from now.
  void inject(std::string_view spec);
  // Disarms every fault and ends every outage.
  void heal();
  std::vector<std::string> unfired_faults() const;

  // Holds back the completions of the given kind that no poll has seen yet, until release(). A held completion cannot
  // be polled, raises no event, and keeps its slot in the send queue.
  void hold(Completions which);
  void release(Completions which = Completions::all);

  // `hook` runs on the calling thread at the start of each ibv_req_notify_cq() in this process, which is after the
  // program's last poll and before the queue is armed. urma_rearm_jfc() also runs the hook, with a null argument. Pass
  // an empty function to remove the hook.
  void before_arm(std::function<void(ibv_cq*)> hook);

  // Counts the objects of all the live processes on the fabric.
  LiveObjects live() const;
  // Returns how often a function such as "ibv_reg_mr" has been called, including the calls that failed. A verbs
  // function and its URMA counterpart share one count.
  std::uint64_t calls(std::string_view verb) const;
  // Returns the misuse reports of strict mode that no earlier call of this function has returned.
  std::vector<std::string> take_misuses();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace cqpoll::mock
