#include "transport/adapters/protobuf/method_table.h"

#include <google/protobuf/descriptor.h>

#include <algorithm>

#include "cqpoll/error.h"

namespace cqpoll::detail {

MethodTable::MethodTable(const std::vector<google::protobuf::Service*>& services) {
  for (google::protobuf::Service* service : services) {
    if (service == nullptr) throw Error(Errc::invalid_option, "a server cannot have a null service");
    const google::protobuf::ServiceDescriptor& descriptor = *service->GetDescriptor();
    for (int index = 0; index < descriptor.method_count(); ++index) {
      const google::protobuf::MethodDescriptor* method = descriptor.method(index);
      const auto [entry, is_new] = methods_.try_emplace(method->full_name());
      if (!is_new)
        throw Error(Errc::invalid_option, "a server can have only one " + std::string(descriptor.full_name()));
      entry->second.service = service;
      entry->second.descriptor = method;
      const auto [short_entry, is_first] =
          by_short_name_.emplace(std::string(descriptor.name()).append(".").append(method->name()), &entry->second);
      if (!is_first) short_entry->second = nullptr;
    }
  }
}

MethodTable::Method* MethodTable::find(std::string_view name, bool takes_short_name) {
  if (const auto found = methods_.find(name); found != methods_.end()) return &found->second;
  const auto found = takes_short_name ? by_short_name_.find(name) : by_short_name_.end();
  return found != by_short_name_.end() ? found->second : nullptr;
}

Status MethodTable::what_is_missing(std::string_view name, bool takes_short_name) const {
  const std::string_view service_name = name.substr(0, name.rfind('.'));
  const bool has_service = std::ranges::any_of(methods_, [&](const auto& entry) {
    const google::protobuf::ServiceDescriptor& service = *entry.second.descriptor->service();
    return service.full_name() == service_name || (takes_short_name && service.name() == service_name);
  });
  return has_service ? Status::no_such_method : Status::no_such_service;
}

std::vector<MethodStats> MethodTable::stats() const {
  std::vector<MethodStats> all;
  all.reserve(methods_.size() + 1);
  for (const auto& [name, method] : methods_) all.push_back(method.counters.read(name));
  std::ranges::sort(all, {}, &MethodStats::method);
  all.push_back(unknown_.read("unknown"));
  return all;
}

}  // namespace cqpoll::detail
