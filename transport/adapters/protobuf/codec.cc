#include "transport/adapters/protobuf/codec.h"

#include <climits>

namespace cqpoll::detail {

const Codec& Codec::of(const ConnectionInfo& connection) {
  return connection.wire == Wire::brpc ? baidu_std_codec()
                                       : envelope_codec((connection.features & kRpcExtensions) != 0);
}

const Codec& Codec::of(Wire wire) { return wire == Wire::brpc ? baidu_std_codec() : envelope_codec(true); }

std::size_t Codec::checked_size(const google::protobuf::Message& body) {
  if (!body.IsInitialized()) [[unlikely]] {
    throw Error(Errc::invalid_option,
                std::string(body.GetTypeName()) + " lacks required fields: " + body.InitializationErrorString());
  }
  return body.ByteSizeLong();
}

std::size_t Codec::checked_size(const rpc::Metadata& metadata) {
  std::size_t size = 0;
  for (const auto& [key, value] : metadata) size += key.size() + value.size();
  if (metadata.size() > rpc::kMaxMetadataEntries || size > rpc::kMaxMetadataBytes) {
    throw Error(Errc::message_too_large, "metadata is at most 1024 entries and 256 KiB; put more in an attachment");
  }
  return size;
}

void Codec::check_size_without_attachment(std::size_t size) {
  if (size > INT_MAX) throw Error(Errc::message_too_large, "a protobuf is at most 2 GiB");
}

}  // namespace cqpoll::detail
