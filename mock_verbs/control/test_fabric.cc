#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <cstdlib>
#include <mutex>

#include "cqpoll/mock.h"
#include "mock_verbs/fabric/fabric.h"
#include "mock_verbs/fabric/fault_injection.h"
#include "mock_verbs/fabric/machine_file.h"
#include "mock_verbs/fabric/sysfs.h"

namespace cqpoll::mock {
namespace {

// Holds the hook of before_arm(). The mock library may call the hook after the TestFabric is gone, so this slot is kept
// apart from the TestFabric and lasts as long as the process.
struct HookSlot {
  std::mutex mutex;
  std::shared_ptr<const std::function<void(ibv_cq*)>> hook;

  static void call(void* slot, void* queue) {
    auto& self = *static_cast<HookSlot*>(slot);
    std::unique_lock lock(self.mutex);
    const auto current = self.hook;
    lock.unlock();
    if (current && *current) (*current)(static_cast<ibv_cq*>(queue));
  }
};

HookSlot& hook_slot() {
  static auto* const slot = new HookSlot;
  return *slot;
}

// Returns the folder of the mock libibverbs that this process has loaded. Throws if the real library is loaded instead.
std::string require_mock_library() {
  Dl_info library{};
  void* marker = ::dlsym(RTLD_DEFAULT, "cqpoll_mock_is_loaded");
  if (marker == nullptr || ::dladdr(marker, &library) == 0) {
    refuse(ENODEV, "this process has loaded the real libibverbs; start the test with `cqpoll mock -- COMMAND`");
  }
  const std::string path = library.dli_fname;
  return path.substr(0, path.rfind('/'));
}

Settings settings_for(const FabricOptions& options) {
  const char* outer = std::getenv(kFabricVariable);
  Settings settings;
  if (outer != nullptr) {
    const std::shared_ptr<Fabric> launch = Fabric::open(outer);
    settings = launch->settings();
    launch->launch_state().has_opened_device.store(true);  // The launcher cannot see the devices of this fabric.
  }
  settings.instrumented = true;
  settings.strict = options.strict;
  settings.trace = settings.trace || options.trace;
  if (options.chaos_seed) settings.chaos_seed = options.chaos_seed;
  return settings;
}

std::shared_ptr<Fabric> begin_fabric(const FabricOptions& options) {
  const Settings settings = settings_for(options);
  const std::string_view vendor = settings.vendor.data();
  const Machine machine = options.machine.empty() ? default_machine(vendor) : parse_machine(options.machine, vendor);
  return Fabric::begin(Fabric::create_file(machine), settings);
}

std::uint32_t mask_of(Completions which) {
  return (which != Completions::receives ? LaunchState::sends : 0U) |
         (which != Completions::sends ? LaunchState::receives : 0U);
}

class EnvironmentVariable {
 public:
  EnvironmentVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    ::setenv(name, value.c_str(), 1);
  }
  ~EnvironmentVariable() {
    if (before_) {
      ::setenv(name_, before_->c_str(), 1);
    } else {
      ::unsetenv(name_);
    }
  }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

std::string library_path_with(const std::string& folder) {
  const char* before = std::getenv("LD_LIBRARY_PATH");
  return before != nullptr && *before != '\0' ? folder + ":" + before : folder;
}

}  // namespace

struct TestFabric::State {
  explicit State(const FabricOptions& options)
      : library_path("LD_LIBRARY_PATH", library_path_with(require_mock_library())),
        fabric(begin_fabric(options)),
        locator(kFabricVariable, fabric->locator()) {}

  const EnvironmentVariable library_path;
  const std::shared_ptr<Fabric> fabric;
  const EnvironmentVariable locator;
  std::mutex mutex;
  std::uint32_t misuses_taken = 0;
};

TestFabric::TestFabric(const FabricOptions& options) : state_(std::make_unique<State>(options)) {
  LaunchState& launch_state = state_->fabric->launch_state();
  launch_state.hook_pid = ::getpid();
  launch_state.hook = HookSlot::call;
  launch_state.hook_argument = &hook_slot();
  // Make the library open the fabric now. A test that counts its descriptors then sees no change on its first real
  // call.
  ibv_free_device_list(ibv_get_device_list(nullptr));
}

TestFabric::~TestFabric() {
  before_arm({});
  std::error_code left_to_the_launcher;
  std::filesystem::remove_all(sysfs_root(*state_->fabric), left_to_the_launcher);
}

void TestFabric::inject(std::string_view spec) {
  const Fabric& fabric = *state_->fabric;
  const std::lock_guard lock(state_->mutex);
  fabric.launch_state().add(parse_fault(spec, fabric.machine()));
  advance_outages(fabric);
  fabric.notify_all(Topic::contexts);
}

void TestFabric::heal() { mock::heal(*state_->fabric); }

std::vector<std::string> TestFabric::unfired_faults() const { return state_->fabric->launch_state().unfired_faults(); }

void TestFabric::hold(Completions which) { state_->fabric->launch_state().held.fetch_or(mask_of(which)); }

void TestFabric::release(Completions which) {
  state_->fabric->launch_state().held.fetch_and(~mask_of(which));
  state_->fabric->notify_all(Topic::completion_queues);
}

void TestFabric::before_arm(std::function<void(ibv_cq*)> hook) {
  auto replacement = std::make_shared<const std::function<void(ibv_cq*)>>(std::move(hook));
  const std::lock_guard lock(hook_slot().mutex);
  hook_slot().hook.swap(replacement);
}

LiveObjects TestFabric::live() const {
  const auto count = [this](Object kind) {
    std::size_t total = 0;
    for (const ProcessSlot& slot : state_->fabric->header().slots) {
      if (ProcessSlot::is_alive(slot.incarnation.load())) {
        total += slot.live_objects[static_cast<std::size_t>(kind)].load();
      }
    }
    return total;
  };
  return {count(Object::context), count(Object::pd),  count(Object::mr),         count(Object::channel),
          count(Object::cq),      count(Object::srq), count(Object::qp),         count(Object::import),
          count(Object::ah),      count(Object::mw),  count(Object::cm_channel), count(Object::cm_id)};
}

std::uint64_t TestFabric::calls(std::string_view verb) const {
  return state_->fabric->launch_state().calls[static_cast<std::size_t>(parse_verb(verb))].load();
}

std::vector<std::string> TestFabric::take_misuses() {
  const LaunchState& launch_state = state_->fabric->launch_state();
  const std::lock_guard lock(state_->mutex);
  std::vector<std::string> sentences;
  while (state_->misuses_taken < launch_state.misuse_count()) {
    sentences.push_back(launch_state.misuse(state_->misuses_taken));
    ++state_->misuses_taken;
  }
  return sentences;
}

}  // namespace cqpoll::mock
