#pragma once

#include <string>
#include <string_view>

#include "transport/adapters/grpc/grpc_types.h"

// Converts between gRPC's socket addresses and cqpoll's "HOST:PORT". Nothing here looks up a name.
namespace cqpoll::detail {

int family_of(const ResolvedAddress& address);
bool is_ip(const ResolvedAddress& address);
int port_of(const ResolvedAddress& address);
// Whether the host is 0.0.0.0 or ::, either of which gRPC takes to mean all the addresses of both families.
bool is_wildcard(const ResolvedAddress& address);

std::string host_and_port_of(const ResolvedAddress& address);
// The form in which gRPC names a peer, such as "ipv4:10.0.0.7:50051".
std::string uri_of(const ResolvedAddress& address);

// These return an empty address, which is not IP, if they fail. An IPv4-mapped address becomes an IPv4 address.
ResolvedAddress parse_address(std::string_view host_and_port);
ResolvedAddress socket_name(int socket);
ResolvedAddress peer_name(int socket);

}  // namespace cqpoll::detail
