#pragma once

#include <list>
#include <mutex>
#include <vector>

#include "cqpoll/grpc.h"
#include "cqpoll/process.h"

namespace cqpoll::detail {

// What GrpcEngine::connections() reports. Any thread may call.
class GrpcConnectionTable {
 public:
  // Keeps a connection in the table, which must outlive the row.
  class Row {
   public:
    Row(GrpcConnectionTable& table, GrpcConnection connection);
    Row(const Row&) = delete;
    Row& operator=(const Row&) = delete;
    ~Row();

   private:
    GrpcConnectionTable& table_;
    std::list<GrpcConnection>::iterator position_;
  };

  std::vector<GrpcConnection> snapshot() const;

 private:
  const ForkGeneration generation_;
  mutable std::mutex mutex_;
  std::list<GrpcConnection> connections_;
};

}  // namespace cqpoll::detail
