// Initialising the library, listing its devices, and creating contexts on them.
#include <arpa/inet.h>
#include <unistd.h>
#include <urma_ubagg.h>

#include <cstdio>
#include <cstring>
#include <span>

#include "mock_verbs/fabric/machine_keys.h"
#include "mock_verbs/urma/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::urma;

namespace {

std::atomic<bool> is_initialised{false};
std::atomic<int> contexts{0};
std::atomic<pid_t> process_of_contexts{0};

template <class Body>
int on_library(Verb verb, Body body) noexcept try {
  Call call(verb, Api::urma, current_fabric(), "the library");
  return call.run([&] { body(call); });
} catch (const std::exception& error) {
  print_line(error.what());
  errno = ENODEV;
  return ENODEV;
}

// Runs `body(spec, call)` as a Call on the device. Returns 0 or an error number.
template <class Body>
int on_device(Verb verb, urma_device_t* device, Body body) noexcept {
  const std::shared_ptr<Fabric> fabric = to_mock(device).fabric.lock();
  Call call(verb, Api::urma, fabric, device->name);
  return call.run([&] {
    call.require_or_misuse(!to_mock(device).is_freed.load(), ENODEV,
                           "liburma has freed this record, as a listing found the device removed; list it again");
    require(fabric && !fabric->link_state().devices[to_mock(device).index].removed.is_active(), ENODEV,
            "the device has been removed");
    body(fabric->machine().devices[to_mock(device).index], call);
  });
}

std::shared_ptr<ListedDevice> make_device(const DeviceSpec& spec, std::uint32_t /*index*/) {
  auto device = std::make_shared<Device>();
  std::snprintf(device->name, sizeof(device->name), "%s", spec.name.data());
  std::snprintf(device->path, sizeof(device->path), "/dev/uburma/%s", spec.name.data());
  device->type = URMA_TRANSPORT_UB;
  return device;
}

urma_eid_t eid_at(const DeviceSpec& spec, std::uint32_t index) {
  return std::bit_cast<urma_eid_t>(spec.ports[0].gids[index].gid);
}

}  // namespace

urma_status_t urma_init(urma_init_attr_t* /*attributes*/) {
  return status_of(on_library(Verb::init, [](Call&) {
    const bool was_initialised = is_initialised.exchange(true);
    require(!was_initialised, EEXIST, "it has been initialised already");
  }));
}

urma_status_t urma_uninit() {
  return status_of(on_library(Verb::uninit, [](Call& call) {
    call.require_or_misuse(contexts.load() == 0, EAGAIN,
                           "contexts are open, maybe another part of the program's; urma_init keeps no count");
    is_initialised.store(false);
  }));
}

urma_device_t** urma_get_device_list(int* count) {
  urma_device_t** list = nullptr;
  on_library(Verb::get_device_list, [&](Call& call) {
    call.require_or_misuse(count != nullptr, EINVAL, "the count may not be null");
    *count = 0;
    call.require_or_misuse(is_initialised.load(), ENODEV, "urma_init must come first");
    const std::vector<ListedDevice*> devices = current_devices(Api::urma, make_device);
    require(!devices.empty(), ENODEV, "there is no URMA device");
    list = new urma_device_t*[devices.size()];
    for (ListedDevice* device : devices) list[(*count)++] = static_cast<Device*>(device);
  });
  return list;
}

void urma_free_device_list(urma_device_t** list) { delete[] list; }

urma_device_t* urma_get_device_by_name(char* name) {
  int count = 0;
  urma_device_t** const list = urma_get_device_list(&count);
  urma_device_t* found = nullptr;
  for (urma_device_t* device : std::span(list, static_cast<std::size_t>(count))) {
    if (std::strcmp(device->name, name) == 0) found = device;
  }
  urma_free_device_list(list);
  if (found == nullptr) errno = ENODEV;
  return found;
}

urma_status_t urma_query_device(urma_device_t* device, urma_device_attr_t* attributes) {
  return status_of(on_device(Verb::query_device, device, [&](const DeviceSpec& spec, Call&) {
    *attributes = {};
    urma_device_cap_t& caps = attributes->dev_cap;
    caps.max_jfc_depth = spec.limits.max_cqe;
    caps.max_jfs_depth = spec.limits.max_qp_wr;
    caps.max_jfr_depth = spec.limits.max_srq_wr;
    caps.max_jfs_inline_len = spec.limits.max_inline;
    caps.max_jfs_sge = caps.max_jfr_sge = spec.limits.max_sge;
    caps.max_jfs_rsge = caps.ceq_cnt = 1;
    caps.max_msg_size = caps.max_read_size = caps.max_write_size = spec.limits.max_message;
    caps.trans_mode = static_cast<std::uint16_t>(URMA_TM_RM | (spec.has_rc ? URMA_TM_RC : 0U));
    for (const urma_tp_type_t path : {URMA_RTP, URMA_CTP}) {
      if (!has_path(spec, path)) continue;
      caps.priority_info[priority_of(path)].SL = priority_of(path);
      caps.priority_info[priority_of(path)].tp_type.bs = {path == URMA_RTP, path == URMA_CTP, false};
    }
    const bool is_down =
        !spec.ports[0].active ||
        to_mock(device).fabric.lock()->link_state().devices[to_mock(device).index].ports[0].down.is_active();
    attributes->port_cnt = 1;
    attributes->port_attr[0].state =
        is_down && !spec.quirks.reports_ports_as_active ? URMA_PORT_DOWN : URMA_PORT_ACTIVE;
  }));
}

urma_eid_info_t* urma_get_eid_list(urma_device_t* device, std::uint32_t* count) {
  urma_eid_info_t* list = nullptr;
  on_device(Verb::query_gid, device, [&](const DeviceSpec& spec, Call&) {
    list = new urma_eid_info_t[kMaxGids]();
    *count = 0;
    for (std::uint32_t index = 0; index < kMaxGids; ++index) {
      if (spec.ports[0].gids[index].present()) list[(*count)++] = {eid_at(spec, index), index};
    }
  });
  return list;
}

void urma_free_eid_list(urma_eid_info_t* list) { delete[] list; }

void urma_u32_to_eid(std::uint32_t ipv4, urma_eid_t* eid) {
  *eid = std::bit_cast<urma_eid_t>(gid_of_ipv4(htonl(ipv4)));
}

int urma_str_to_eid(const char* text, urma_eid_t* eid) try {
  *eid = std::bit_cast<urma_eid_t>(parse_gid(text).gid);
  return 0;
} catch (const std::system_error&) {
  return -EINVAL;
}

urma_context_t* urma_create_context(urma_device_t* device, std::uint32_t eid_index) {
  urma_context_t* context = nullptr;
  on_device(Verb::open_device, device, [&](const DeviceSpec& spec, Call& call) {
    call.require_or_misuse(is_initialised.load(), EINVAL, "urma_uninit has been called");
    call.require_or_misuse(contexts.load() == 0 || process_of_contexts.load() == ::getpid(), EPERM,
                           "the process was forked while a context was open, which liburma does not support");
    call.require_or_misuse(eid_index < kMaxGids && spec.ports[0].gids[eid_index].present(), EINVAL,
                           "there is no EID at that index; take eid_index from urma_get_eid_list");

    auto opened = std::make_unique<Opened>();
    opened->open(to_mock(device), device->name);
    opened->dev = device;
    opened->async_fd = opened->engine->events().descriptor();
    opened->eid = eid_at(spec, eid_index);
    opened->eid_index = eid_index;
    opened->uasid = opened->node().slot();
    const std::lock_guard lock(opened->node().control_mutex());
    opened->pd = opened->node().new_number();
    process_of_contexts.store(::getpid());
    ++contexts;
    context = opened.release();
  });
  return context;
}

urma_status_t urma_user_ctl(urma_context_t* context, urma_user_ctl_in_t* in, urma_user_ctl_out_t* out) {
  const urma_status_t status = control(Verb::user_ctl, to_mock(context), [&](Opened& opened, Call& call) {
    call.require_or_misuse(in != nullptr && out != nullptr, EINVAL, "no argument may be null");
    require(in->opcode == BONDP_USER_CTL_SET_BONDING_MODE, EOPNOTSUPP, "the mock only sets the bonding mode");
    call.require_or_misuse(opened.engine->spec().is_bonding(), EINVAL,
                           "on a plain device, that opcode deletes a jetty");
    call.require_or_misuse(in->len == sizeof(bondp_set_bonding_mode_in_t) && opened.object_count() == 0, EINVAL,
                           "it takes a bondp_set_bonding_mode_in_t, before any object is made on the context");
    const auto& wanted = *reinterpret_cast<const bondp_set_bonding_mode_in_t*>(in->addr);
    require(wanted.bonding_mode == BONDP_BONDING_MODE_STANDALONE, EOPNOTSUPP, "the mock has only the standalone mode");
    opened.is_at_die_level = wanted.bonding_level == BONDP_BONDING_LEVEL_IODIE;
  });
  return status == URMA_SUCCESS ? URMA_SUCCESS : URMA_FAIL;
}

urma_status_t urma_delete_context(urma_context_t* context) {
  std::unique_ptr<Opened> closed;  // The Call refers to the context, so the context must be freed after the Call.
  return teardown(Verb::close_device, to_mock(context), [&](Opened& opened, Call& call, auto& lock) {
    if (const std::size_t left = opened.object_count(); left != 0) {
      call.refuse_as_misuse(EAGAIN,
                            std::to_string(left) + " object(s) made or imported on it are left; delete those first");
    }
    lock.unlock();
    opened.close();
    --contexts;
    closed.reset(&opened);
    if (call.is_strict()) leak(std::move(closed));
  });
}
