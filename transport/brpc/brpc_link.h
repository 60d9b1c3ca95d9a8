#pragma once

#include <chrono>

#include "transport/brpc/brpc_hello.h"
#include "transport/lane/lane.h"
#include "transport/setup/device_set.h"
#include "transport/wire/hello.h"

// What the two sides of brpc's handshake have in common: how its terms translate to those of an unframed verbs link.
namespace cqpoll::detail {

// Returns the verbs provider. Throws Error, with the reason, unless the options allow it and prefer it to TCP.
const Provider& provider_for_brpc(const DeviceSet& devices);

// Throws Error if the link's buffers or queues are smaller than brpc allows.
BrpcHello::Offer offer_of(const Link& link, const TransportOptions& options);

// An offer does not name its link layer. A LID does not settle it either, because irdma reports one on RoCE.
enum class LinkLayer : std::uint8_t { infiniband, ethernet };
LinkLayer link_layer_of(const Link& link);

// Says the same as a hello of cqpoll's would. Without an offer, it is for a connection on TCP.
Hello translate(const BrpcHello::Offer& offer, const Provider& verbs, LinkLayer layer);
Hello translate_no_offer();

// Sets only the two windows.
Lane::Config windows_for(const BrpcHello::Offer& own, const BrpcHello::Offer& peer);

// brpc has no heartbeat, so the kernel has to find a host that has died or been cut off. It then ends the socket.
void have_kernel_watch_peer(int socket, std::chrono::milliseconds peer_timeout) noexcept;

}  // namespace cqpoll::detail
