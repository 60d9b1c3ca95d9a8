#pragma once

#include "cqpoll/runtime.h"
#include "cqpoll/transport.h"

// Linking cqpoll::flags defines the --urma_* gflags. A host that has flags of those names fills the structs itself.
namespace cqpoll {

// Call these after gflags has parsed the command line. They throw Error, naming the flag, for a value out of range.
RuntimeOptions options_from_flags();
TransportOptions transport_options_from_flags();

}  // namespace cqpoll
