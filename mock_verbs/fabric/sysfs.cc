#include "mock_verbs/fabric/sysfs.h"

#include <endian.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <bit>
#include <cstdio>
#include <cstring>
#include <span>
#include <thread>
#include <vector>

namespace cqpoll::mock {
namespace {

namespace fs = std::filesystem;

template <class... Arguments>
std::string formatted(const char* format, Arguments... arguments) {
  std::array<char, 128> text{};
  std::snprintf(text.data(), text.size(), format, arguments...);
  return text.data();
}

// GUIDs and GIDs are written as "fe80:0000:...", with no zeros left out.
std::string in_groups(std::span<const std::uint8_t> bytes) {
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); at += 2) text += formatted(":%02x%02x", bytes[at], bytes[at + 1]);
  return text.substr(1);
}

// Returns the first line, or nothing if the file cannot be read.
std::string read_line(const fs::path& file) {
  std::array<char, 4096> text{};
  const Descriptor source(::open(file.c_str(), O_RDONLY | O_CLOEXEC));
  if (!source || ::read(source.get(), text.data(), text.size() - 1) < 0) return {};
  return {text.data(), std::strcspn(text.data(), "\n")};
}

// The folders and files get their modes whatever the umask is, because a process of the launch may change its user.
// This never makes the launch's own folder, which a process that outlives the launch would then leave behind.
void make_folders(const fs::path& folder) {
  if (fs::exists(folder)) return;
  if (folder.filename().string().starts_with(kTemporaryFolderPrefix)) refuse(ENOENT, "the launch has ended");
  make_folders(folder.parent_path());
  if (::mkdir(folder.c_str(), 0755) != 0 || ::chmod(folder.c_str(), 0755) != 0) refuse_for_errno("mkdir");
}

void write_line(const fs::path& file, const std::string& line) {
  const Descriptor target(::open(file.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0444), "open");
  if (::fchmod(target.get(), 0444) != 0 || ::dprintf(target.get(), "%s\n", line.c_str()) < 0) refuse_for_errno("write");
}

using Attributes = std::vector<std::pair<std::string, std::string>>;

void write_folder(const fs::path& folder, const Attributes& attributes) {
  make_folders(folder);
  for (const auto& [name, value] : attributes) write_line(folder / name, value);
}

// The link is relative, as in sysfs, so that it leads to the same place inside and outside the interposer.
void link(const fs::path& name, const fs::path& target) {
  make_folders(name.parent_path());
  if (!fs::is_symlink(name)) fs::create_symlink(target.lexically_relative(name.parent_path()), name);
}

// No other thread of any process has this name, so nobody sees a file or a tree before it is whole.
fs::path scratch_beside(const fs::path& root) { return root.string() + "." + std::to_string(::gettid()); }

void write_pci_function(const fs::path& sys, const fs::path& folder, const DeviceSpec& device, bool is_bridge) {
  const std::string node = "/sys/devices/system/node/node" + std::to_string(std::max(device.numa_node, 0));
  const std::string cpus = read_line(device.numa_node < 0 ? "/sys/devices/system/cpu/online" : node + "/cpulist");
  // The verbs calls give Mellanox's IEEE number as its vendor id, and the other vendors' PCI numbers.
  const std::uint32_t vendor = device.vendor_id == 0x02c9 ? 0x15b3 : device.vendor_id & 0xffff;
  const std::uint32_t kind = device.ports[0].ethernet ? 0x020000 : 0x020700;
  const std::string address = folder.filename();
  write_folder(folder, {{"class", formatted("0x%06x", is_bridge ? 0x060400 : kind)},
                        {"vendor", formatted("0x%04x", vendor)},
                        {"device", formatted("0x%04x", device.part_id)},
                        {"numa_node", std::to_string(device.numa_node)},
                        {"local_cpulist", cpus},
                        {"local_cpus", read_line(node + "/cpumap")},
                        {"max_link_speed", "32.0 GT/s PCIe"},
                        {"max_link_width", "16"},
                        {"current_link_speed", "32.0 GT/s PCIe"},
                        {"current_link_width", "16"},
                        {"uevent", "PCI_SLOT_NAME=" + address}});
  link(folder / "subsystem", sys / "bus/pci");
  link(sys / "bus/pci/devices" / address, folder);
  const std::string bus = address.substr(0, address.rfind(':'));
  make_folders(folder.parent_path() / "pci_bus" / bus);
  link(sys / "class/pci_bus" / bus, folder.parent_path() / "pci_bus" / bus);
}

// The kernel fails a read of the type or netdev of an empty GID entry. Here, those files are absent.
void write_port(const fs::path& folder, const PortSpec& port) {
  write_folder(folder,
               {{"link_layer", port.ethernet ? "Ethernet" : "InfiniBand"},
                {"rate", formatted("%u Gb/sec (%uX %s)", port.rate.gbps, port.rate.lanes, port.rate.speed_name.data())},
                {"lid", formatted("0x%x", port.lid)},
                {"lid_mask_count", "0"},
                {"sm_lid", "0x0"},
                {"sm_sl", "0"},
                {"cap_mask", "0x00000000"}});
  Attributes gids;
  Attributes types;
  Attributes netdevs;
  for (const GidEntry& entry : port.gids) {
    const std::string index = std::to_string(gids.size());
    gids.emplace_back(index, in_groups(entry.gid));
    if (entry.present()) types.emplace_back(index, entry.type == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1");
    if (entry.present() && port.ethernet) netdevs.emplace_back(index, port.netdev.data());
  }
  write_folder(folder / "gids", gids);
  write_folder(folder / "gid_attrs/types", types);
  write_folder(folder / "gid_attrs/ndevs", netdevs);
  for (std::uint32_t index = 0; index < port.pkey_count; ++index) {
    write_folder(folder / "pkeys", {{std::to_string(index), formatted("0x%04x", port.pkeys[index])}});
  }
  // The mock's links corrupt nothing, and are never congested.
  write_folder(folder / "counters",
               {{"symbol_error", "0"}, {"port_rcv_errors", "0"}, {"port_xmit_discards", "0"}, {"port_xmit_wait", "0"}});
  make_folders(folder / "hw_counters");
}

// The host's loopback interface stands in by default, and must not come to look like a PCI device.
void write_netdev(const fs::path& sys, const fs::path& function, const std::string& name, std::uint32_t port) {
  if (fs::exists(function / "net" / name)) return;
  write_folder(function / "net" / name, {{"dev_port", std::to_string(port - 1)}, {"dev_id", "0x0"}});
  if (name != "lo") link(sys / "class/net" / name / "device", function);
}

fs::path folder_of(const fs::path& sys, const DeviceSpec& device) {
  return sys / "devices" / device.pci_path.data() / "infiniband" / device.name.data();
}

void write_device(const fs::path& root, const DeviceSpec& device, std::uint32_t index) {
  const fs::path sys = root / "sys";
  const fs::path function = sys / "devices" / device.pci_path.data();
  for (fs::path each = function; !each.filename().string().starts_with("pci"); each = each.parent_path()) {
    if (!fs::exists(each / "class")) write_pci_function(sys, each, device, each != function);
  }

  constexpr std::array kNodeTypes{"1: CA", "4: RNIC", "7: unspecified"};  // These are in the order of Transport.
  const std::string guid = in_groups(std::bit_cast<std::array<std::uint8_t, 8>>(htobe64(device.guid)));
  const fs::path folder = folder_of(sys, device);
  write_folder(folder, {{"node_type", kNodeTypes.at(static_cast<std::size_t>(device.transport))},
                        {"node_guid", guid},
                        {"sys_image_guid", guid},
                        {"node_desc", "cqpoll mock"},
                        {"fw_ver", CQPOLL_VERSION}});
  link(folder / "device", function);
  for (std::uint32_t number = 1; number <= device.port_count; ++number) {
    const PortSpec& port = *device.port(number);
    write_port(folder / "ports" / std::to_string(number), port);
    if (port.ethernet) write_netdev(sys, function, port.netdev.data(), number);
  }

  const std::string node = "uverbs" + std::to_string(index);
  write_folder(function / "infiniband_verbs" / node, {{"ibdev", device.name.data()}, {"abi_version", "1"}});
  link(function / "infiniband_verbs" / node / "device", function);
  link(sys / "class/infiniband_verbs" / node, function / "infiniband_verbs" / node);
  fs::create_symlink("/dev/null", root / "dev/infiniband" / node);
}

void write_tree(const fs::path& root, const Machine& machine) {
  const fs::path scratch = scratch_beside(root);
  make_folders(scratch / "sys/class/infiniband");
  write_folder(scratch / "sys/class/infiniband_verbs", {{"abi_version", "6"}});
  make_folders(scratch / "dev/infiniband");
  fs::create_symlink("/dev/null", scratch / "dev/infiniband/rdma_cm");
  for (std::uint32_t index = 0; index < machine.device_count; ++index) {
    if (machine.devices[index].api == Api::verbs) write_device(scratch, machine.devices[index], index);
  }
  if (::rename(scratch.c_str(), root.c_str()) != 0) fs::remove_all(scratch);  // Another thread was quicker.
}

Attributes changing_attributes(const Fabric& fabric, std::uint32_t device, std::uint32_t number) {
  const Outage& down = fabric.link_state().devices[device].ports[number - 1].down;
  const bool is_active = fabric.machine().devices[device].port(number)->active && !down.is_active();
  const std::uint32_t port = PortCounters::index_of(device, number);
  const PortCounters::Total sent = fabric.port_counters().sent_by(port);
  const PortCounters::Total received = fabric.port_counters().received_by(port);
  const PortCounters::Retries& retries = fabric.port_counters().retries(port);
  return {{"state", is_active ? "4: ACTIVE" : "1: DOWN"},
          {"phys_state", is_active ? "5: LinkUp" : "3: Disabled"},
          {"counters/port_xmit_data", std::to_string(sent.bytes / 4)},  // InfiniBand counts words of four bytes.
          {"counters/port_rcv_data", std::to_string(received.bytes / 4)},
          {"counters/port_xmit_packets", std::to_string(sent.packets)},
          {"counters/port_rcv_packets", std::to_string(received.packets)},
          {"counters/link_downed", std::to_string((down.changes.load() + 1) / 2)},
          {"hw_counters/local_ack_timeout_err", std::to_string(retries.ack_timeouts.load())},
          {"hw_counters/rnr_nak_retry_err", std::to_string(retries.rnr_naks.load())}};
}

// Without this lock, a slow process could put an older count in place of a newer one. The wait is bounded, because a
// process that is stopped must hold up no other.
class UpdateLock {
 public:
  explicit UpdateLock(const fs::path& root) : root_(::open(root.c_str(), O_RDONLY | O_CLOEXEC), "open") {
    const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(100);
    while (::flock(root_.get(), LOCK_EX | LOCK_NB) != 0) {
      if (Clock::now() > deadline) return;
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    is_held_ = true;
  }
  ~UpdateLock() { ::flock(root_.get(), LOCK_UN); }  // A child that was forked meanwhile keeps the descriptor open.

  bool is_held() const { return is_held_; }

 private:
  Descriptor root_;
  bool is_held_ = false;
};

void update_device(const fs::path& root, const Fabric& fabric, std::uint32_t index) {
  const DeviceSpec& device = fabric.machine().devices[index];
  const fs::path folder = folder_of(root / "sys", device);
  for (std::uint32_t number = 1; number <= device.port_count; ++number) {
    for (const auto& [name, value] : changing_attributes(fabric, index, number)) {
      const fs::path file = folder / "ports" / std::to_string(number) / name;
      if (read_line(file) == value) continue;
      write_line(scratch_beside(root), value);
      fs::rename(scratch_beside(root), file);
    }
  }
  const fs::path entry = root / "sys/class/infiniband" / device.name.data();
  if (fabric.link_state().devices[index].removed.is_active()) {
    ::unlink(entry.c_str());
  } else if (::symlink(folder.lexically_relative(entry.parent_path()).c_str(), entry.c_str()) != 0 && errno != EEXIST) {
    refuse_for_errno("symlink");
  }
}

}  // namespace

fs::path sysfs_root(const Fabric& fabric) {
  const fs::path launch = fabric.settings().temporary_folder.data();
  return launch.empty() ? launch : launch / std::to_string(fabric.id());
}

bool update_sysfs(const Fabric& fabric) {
  const fs::path root = sysfs_root(fabric);
  if (root.empty()) return false;
  try {
    if (!fs::exists(root)) write_tree(root, fabric.machine());
    const UpdateLock lock(root);
    for (std::uint32_t index = 0; index < fabric.machine().device_count && lock.is_held(); ++index) {
      if (fabric.machine().devices[index].api == Api::verbs) update_device(root, fabric, index);
    }
    return true;
  } catch (const std::system_error&) {
    return ::access(root.c_str(), F_OK) == 0;
  }
}

}  // namespace cqpoll::mock
