#pragma once

#include <optional>

#include "transport/adapters/grpc/grpc_types.h"
#include "transport/adapters/grpc/plain_socket.h"
#include "transport/adapters/stream/pipe.h"

// Moves gRPC's slices to and from the two kinds of stream. No call blocks, and each needs the stream's lock.
namespace cqpoll::detail {

// Holds nothing if the call must be repeated after the stream's next change.
using Attempt = std::optional<absl::Status>;

// These succeed if they have appended at least one byte. The end of the stream is an error.
Attempt try_read(Pipe& pipe, SliceBuffer& buffer);
Attempt try_read(PlainSocket& socket, SliceBuffer& buffer);

// These remove from `data` what the stream takes, and succeed once that is everything.
Attempt try_write(Pipe& pipe, SliceBuffer& data);
Attempt try_write(PlainSocket& socket, SliceBuffer& data);

}  // namespace cqpoll::detail
