// Finding, opening and closing devices.
#include <endian.h>
#include <fcntl.h>

#include "mock_verbs/verbs/data_path.h"
#include "mock_verbs/verbs/extended_polling.h"
#include "mock_verbs/verbs/instrumented_data_path.h"
#include "mock_verbs/verbs/memory_windows.h"
#include "mock_verbs/verbs/objects.h"
#include "mock_verbs/verbs/query.h"
#include "mock_verbs/verbs/queue_pair.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::verbs;

namespace {

std::shared_ptr<ListedDevice> make_device(const DeviceSpec& spec, std::uint32_t index) {
  auto device = std::make_shared<Device>();
  // The rows are in the order of Transport.
  constexpr std::array kTypes{std::pair{IBV_NODE_CA, IBV_TRANSPORT_IB}, std::pair{IBV_NODE_RNIC, IBV_TRANSPORT_IWARP},
                              std::pair{IBV_NODE_UNSPECIFIED, IBV_TRANSPORT_UNSPECIFIED}};
  std::tie(device->node_type, device->transport_type) = kTypes.at(static_cast<std::size_t>(spec.transport));
  std::snprintf(device->name, sizeof(device->name), "%s", spec.name.data());
  const std::string own_folder = std::string("/sys/class/infiniband/") + spec.name.data();
  std::snprintf(device->ibdev_path, sizeof(device->ibdev_path), "%s",
                spec.sysfs_path[0] != '\0' ? spec.sysfs_path.data() : own_folder.c_str());
  std::snprintf(device->dev_path, sizeof(device->dev_path), "/sys/class/infiniband_verbs/uverbs%u", index);
  std::snprintf(device->dev_name, sizeof(device->dev_name), "uverbs%u", index);
  return device;
}

void destroy_what_is_left(Opened& opened) {
  Node& node = opened.node();
  const std::lock_guard lock(node.control_mutex());
  const std::size_t left = opened.qps.size() + opened.srqs.size() + opened.cqs.size() + opened.channels.size() +
                           opened.mws.size() + opened.ahs.size() + opened.mrs.size() + opened.pds.size();
  if (left != 0 && !opened.engine->is_removed()) {
    node.fabric().launch_state().warn("ibv_close_device on " + opened.name + ": " + std::to_string(left) +
                                      " object(s) made on it were never destroyed");
  }
  const auto stop_engine = [](auto& object) { object.engine.reset(); };
  opened.qps.remove_all(node, stop_engine);
  opened.srqs.remove_all(node, stop_engine);
  opened.cqs.remove_all(node, stop_engine);
  opened.channels.remove_all(node, stop_engine);
  opened.ahs.remove_all(node, [](Ah&) {});
  opened.mws.remove_all(node, [&](Mw& mw) { node.windows().remove(mw.handle); });
  opened.mrs.remove_all(node, [&](Mr& mr) { mr.remove_keys(node); });
  opened.pds.remove_all(node, [](Pd&) {});
}

}  // namespace

ibv_device** ibv_get_device_list(int* num_devices) {
  std::vector<Device*> devices;
  try {
    for (ListedDevice* device : current_devices(Api::verbs, make_device)) {
      devices.push_back(static_cast<Device*>(device));
    }
  } catch (const std::exception& error) {
    print_line(error.what());  // Print the cause, because the program can only report that it found no device.
  }
  auto** list = new (std::nothrow) ibv_device*[devices.size() + 1]();
  if (list != nullptr) std::copy(devices.begin(), devices.end(), list);
  if (num_devices != nullptr) *num_devices = static_cast<int>(devices.size());
  return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

const char* ibv_get_device_name(ibv_device* device) { return device->name; }

// Programs use the index to ask the kernel about the device by netlink, and the kernel knows no mock device. The real
// library also returns -1 where the kernel gives no index.
int ibv_get_device_index(ibv_device* /*device*/) { return -1; }

__be64 ibv_get_device_guid(ibv_device* device) { return htobe64(guid_of_device(to_mock(device).index)); }

ibv_context* ibv_open_device(ibv_device* device) {
  ibv_context* context = nullptr;
  Call(Verb::open_device, Api::verbs, to_mock(device).fabric.lock(), device->name).run([&] {
    auto opened = std::make_unique<Opened>();
    opened->open(to_mock(device), device->name);
    opened->sz = sizeof(verbs_context);
    opened->context.device = device;
    // The mock has no command channel. cmd_fd must still be valid, because programs duplicate it before they learn that
    // nothing can be imported.
    opened->context.cmd_fd = opened->context.async_fd = opened->engine->events().descriptor();
    opened->context.num_comp_vectors = static_cast<int>(opened->engine->spec().comp_vectors);
    opened->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
    if (opened->instrumented) {
      install_instrumented_data_path(opened->context.ops);
    } else {
      install_data_path(opened->context.ops);
    }
    install_windows(opened->context.ops);
    opened->create_cq_ex = create_cq_ex;
    opened->create_qp_ex = create_qp_ex;
    opened->query_device_ex = query_device_ex;

    context = &opened.release()->context;
  });
  return context;
}

int ibv_close_device(ibv_context* context) {
  Call call(Verb::close_device, to_mock(context));
  const int error = call.run([&] {
    Opened& opened = to_mock(context);
    require(!opened.node().is_inherited(), EIO, "the device was opened before a fork, and is still the parent's");
    destroy_what_is_left(opened);
    opened.close();
    std::unique_ptr<Opened> remains(&opened);
    if (call.is_strict()) leak(std::move(remains));
  });
  return error != 0 ? -1 : 0;
}

extern "C" const char* ibv_get_sysfs_path() { return "/sys"; }

// Reads the file without its final newline, and returns the length of the text.
extern "C" int ibv_read_sysfs_file(const char* directory, const char* file, char* buffer, size_t size) {
  const Descriptor folder(::open(directory, O_PATH | O_CLOEXEC));
  const Descriptor source(folder ? ::openat(folder.get(), file, O_RDONLY | O_CLOEXEC) : -1);
  ssize_t length = source ? ::read(source.get(), buffer, size) : -1;
  if (length > 0 && buffer[length - 1] == '\n') --length;
  if (length < 0 || static_cast<std::size_t>(length) == size) return -1;
  buffer[length] = '\0';
  return static_cast<int>(length);
}

// TestFabric looks for this symbol to tell the mock from the real library.
extern "C" void cqpoll_mock_is_loaded() {}
