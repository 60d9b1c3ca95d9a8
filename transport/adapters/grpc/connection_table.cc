#include "transport/adapters/grpc/connection_table.h"

#include <utility>

namespace cqpoll::detail {

GrpcConnectionTable::Row::Row(GrpcConnectionTable& table, GrpcConnection connection) : table_(table) {
  const std::lock_guard lock(table_.mutex_);
  position_ = table_.connections_.insert(table_.connections_.end(), std::move(connection));
}

GrpcConnectionTable::Row::~Row() {
  if (table_.generation_.is_inherited()) return;
  const std::lock_guard lock(table_.mutex_);
  table_.connections_.erase(position_);
}

std::vector<GrpcConnection> GrpcConnectionTable::snapshot() const {
  if (generation_.is_inherited()) return {};
  const std::lock_guard lock(mutex_);
  return {connections_.begin(), connections_.end()};
}

}  // namespace cqpoll::detail
