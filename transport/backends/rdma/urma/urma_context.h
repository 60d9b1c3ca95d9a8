#pragma once

#include "transport/backends/rdma/urma/urma_devices.h"

namespace cqpoll::detail {

// An open device with one of its EIDs, and the settings with which its jetties are made.
class UrmaContext {
 public:
  // Throws Error.
  UrmaContext(const UrmaErrors& errors, nic::DeviceSelector selector, TransportOptions options);
  // Throws Error unless the port is still active and the device still has the EID.
  void refresh() const;

  urma_context_t* get() const { return context_.get(); }
  // Every JFR must name a JFC, and names this otherwise unused JFC. No record arrives here, because each jetty names
  // its own JFC. A JFC that is in use would not do: deleting a JFR drops the records in its JFC that have the JFR's id,
  // and a jetty may have the same id.
  urma_jfc_t* idle_jfc() const { return idle_jfc_.get(); }
  const UrmaErrors& errors() const { return errors_; }
  const TransportOptions& options() const { return options_; }
  const std::string& name() const { return selector_.name; }
  bool is_bonding() const { return is_bonding_device(name()); }
  // These two are as they were when the device was opened.
  const urma_device_cap_t& caps() const { return device_.attributes.dev_cap; }
  const std::vector<urma_eid_info_t>& eids() const { return device_.eids; }
  unsigned port() const { return port_; }

 private:
  unsigned active_port(const urma_device_attr_t& attributes) const;
  std::uint32_t chosen_eid_index() const;
  void set_bonding_mode() const;

  const UrmaErrors errors_;
  const nic::DeviceSelector selector_;
  const TransportOptions options_;
  const UrmaDevice device_;
  const unsigned port_;
  const ContextOwner context_;
  UrmaHandle<urma_jfc_t, urma_delete_jfc> idle_jfc_;
};

}  // namespace cqpoll::detail
