#pragma once

#include <google/protobuf/service.h>

#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "transport/adapters/protobuf/method_counters.h"

namespace cqpoll::detail {

// A server's methods by name, with their counters. Only the counters ever change, so any thread may call.
class MethodTable {
 public:
  struct Method {
    google::protobuf::Service* service = nullptr;
    const google::protobuf::MethodDescriptor* descriptor = nullptr;
    MethodCounters counters;
  };

  // Throws Error for a service that is null or is given twice.
  explicit MethodTable(const std::vector<google::protobuf::Service*>& services);

  // Returns null if the server has no such method. A short name lacks the package, and counts only if no other service
  // of the server has that name too.
  Method* find(std::string_view name, bool takes_short_name);
  // For a name that find() does not know. Says whether its service is missing, or only its method.
  Status what_is_missing(std::string_view name, bool takes_short_name) const;
  MethodCounters& counters_of_unknown_methods() { return unknown_; }
  std::vector<MethodStats> stats() const;

 private:
  std::unordered_map<std::string_view, Method> methods_;
  std::map<std::string, Method*, std::less<>> by_short_name_;  // null if several methods have the name
  MethodCounters unknown_;
};

}  // namespace cqpoll::detail
