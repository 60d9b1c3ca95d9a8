#pragma once

#include <string>

#include "mock_verbs/fabric/shared_file.h"

namespace cqpoll::mock {

// Lets separate launches by one user share a fabric. The name is an abstract socket. Each launcher that joins receives
// both the fabric's file and the listening socket, so the name lasts as long as any of the launchers, and leaves no
// file behind.
class SharedName {
 public:
  // If a fabric already has this name, replaces `fabric` with that fabric. Otherwise gives the name to `fabric`. The
  // descriptor of `fabric` must stay open while this object exists.
  SharedName(const std::string& name, SharedFile& fabric);

  // The descriptor is readable when another launcher is waiting to join.
  int descriptor() const { return listener_.get(); }
  void serve_joining_launcher() const;

 private:
  bool receive_from(const Descriptor& connection, SharedFile& fabric);

  int fabric_;
  Descriptor listener_;
};

}  // namespace cqpoll::mock
