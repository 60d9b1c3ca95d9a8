#pragma once

#include <urma_api.h>

#include <cerrno>
#include <memory>

#include "runtime/out_of_memory.h"
#include "transport/backends/rdma/library_calls.h"
#include "transport/backends/rdma/nic.h"

namespace cqpoll::detail {

template <class Object, auto destroy>
using UrmaHandle = std::unique_ptr<Object, nic::Destroy<destroy>>;

// Makes errors in the category of the code that loaded the module. The module cannot call error_category(), because
// that function is not linked into the module.
class UrmaErrors {
 public:
  explicit UrmaErrors(const std::error_category& category) : category_(category) { prepare_for_out_of_memory(); }

  Error make(Errc code, std::string line) const { return {{static_cast<int>(code), category_}, std::move(line)}; }

  Error of_call(const char* call, int error, std::size_t bytes = 0) const {
    return make(Errc::device_failure, nic::describe_failure(call, error, bytes));
  }

  // Returns the object that `create` makes, and throws Error if it is null. errno is cleared first, because liburma
  // does not always set errno when it fails.
  template <class Create>
  auto made_by(const char* call, Create create, std::size_t bytes = 0) const {
    errno = 0;
    auto* object = create();
    if (object == nullptr) throw of_call(call, errno, bytes);
    return object;
  }

 private:
  const std::error_category& category_;
};

// An open device, and the settings with which its jetties are made.
class UrmaContext {
 public:
  // device_names(), query_device_info() and the constructor throw Error.
  static std::vector<std::string> device_names(const UrmaErrors& errors);
  static nic::DeviceInfo query_device_info(const UrmaErrors& errors, const std::string& name);
  static std::string sysfs_path_of(const std::string& name) { return "/sys/class/ubcore/" + name; }
  UrmaContext(const UrmaErrors& errors, const nic::DeviceSelector& selector);
  // Throws Error unless the port is still active and the device still has the EID.
  void refresh() const;

  urma_context_t* get() const { return context_.get(); }
  // Every JFR must name a JFC, and names this otherwise unused JFC. No record arrives here, because each jetty names
  // its own JFC. A JFC that is in use would not do: deleting a JFR drops the records in its JFC that have the JFR's id,
  // and a jetty may have the same id.
  urma_jfc_t* idle_jfc() const { return idle_jfc_.get(); }
  const UrmaErrors& errors() const { return errors_; }
  const urma_device_cap_t& caps() const { return attributes_.dev_cap; }
  unsigned port() const { return port_; }
  // RC mode is used only over RTP, because it is not reliable over CTP.
  urma_transport_mode_t mode() const {
    return (caps().trans_mode & URMA_TM_RC) != 0 && path_ == URMA_RTP ? URMA_TM_RC : URMA_TM_RM;
  }
  urma_tp_type_t path() const { return path_; }
  std::uint8_t priority() const { return priority_; }
  std::string explain() const;

 private:
  // Counts this process's open contexts, so that a forked child can tell that it has inherited a context.
  struct ContextCount {
    explicit ContextCount(const UrmaErrors& errors);
    ContextCount(const ContextCount&) = delete;
    ~ContextCount();
  };

  unsigned active_port(const urma_device_attr_t& attributes) const;
  void choose_path();

  const UrmaErrors errors_;
  const nic::DeviceSelector selector_;
  const ContextCount context_count_;
  urma_device_t* const device_;
  const urma_device_attr_t attributes_;
  const unsigned port_;
  urma_tp_type_t path_ = URMA_RTP;
  std::uint8_t priority_ = 15;  // the default, for a device that lists no priorities
  UrmaHandle<urma_context_t, urma_delete_context> context_;
  UrmaHandle<urma_jfc_t, urma_delete_jfc> idle_jfc_;
};

}  // namespace cqpoll::detail
