// Finding, opening and closing devices.
#include <endian.h>

#include <cstdio>

#include "mock_verbs/verbs/call.h"
#include "mock_verbs/verbs/registry.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::verbs;

ibv_device** ibv_get_device_list(int* num_devices) {
  ibv_device** list = nullptr;
  guarded([&] {
    std::vector<Device*> devices;
    try {
      devices = current_devices();
    } catch (const std::system_error& error) {
      // Said aloud, as the program can only report that it found no device.
      std::fprintf(stderr, "cqpoll mock: %s\n", error.what());
    }
    list = new ibv_device*[devices.size() + 1]();
    std::copy(devices.begin(), devices.end(), list);
    if (num_devices != nullptr) *num_devices = static_cast<int>(devices.size());
  });
  return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

const char* ibv_get_device_name(ibv_device* device) { return device->name; }

int ibv_get_device_index(ibv_device* device) { return static_cast<int>(static_cast<Device*>(device)->index); }

__be64 ibv_get_device_guid(ibv_device* device) { return htobe64(guid_of_device(static_cast<Device*>(device)->index)); }

ibv_context* ibv_open_device(ibv_device* device) {
  ibv_context* context = nullptr;
  guarded([&] {
    const Device& ours = static_cast<Device&>(*device);
    auto opened = std::make_unique<Opened>();
    Context& engine = opened->engine.emplace(node_for(ours), ours.index);
    require(engine.spec().openable, EACCES, "the device is described as one that cannot be opened");
    opened->sz = sizeof(verbs_context);
    opened->context.device = device;
    opened->context.cmd_fd = -1;
    opened->context.async_fd = engine.events().descriptor();
    opened->context.num_comp_vectors = 1;
    opened->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
    install_data_path(opened->context.ops);
    context = &opened.release()->context;
  });
  return context;
}

int ibv_close_device(ibv_context* context) {
  const int error = control(context, [](Opened& opened) {
    for (Qp& qp : opened.qps) qp.engine.reset();
    for (Srq& srq : opened.srqs) srq.engine.reset();
    for (Cq& cq : opened.cqs) cq.engine.reset();
    for (Mr& mr : opened.mrs) opened.engine->node().deregister(mr.lkey);
  });
  if (error != 0) return -1;
  delete &own(context);
  return 0;
}

// Fork needs no preparation here, as on kernels since 5.12.
int ibv_fork_init() { return 0; }
ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }

// The devices have no entry in sysfs.
extern "C" int ibv_read_sysfs_file(const char* /*directory*/, const char* /*file*/, char* /*buffer*/, size_t /*size*/) {
  errno = ENOENT;
  return -1;
}
