#pragma once

#include <string>

#include "mock_verbs/fabric/shared_file.h"

namespace cqpoll::mock {

// Lets separate launches by one user share a fabric. The name is an abstract socket, and each newcomer is handed both
// the fabric and the listening socket. So the name lasts while any of the launchers does, and leaves no file behind.
class SharedName {
 public:
  // Replaces `fabric` with the one of that name, or gives it the name if there is none. Its descriptor must stay open.
  SharedName(const std::string& name, SharedFile& fabric);

  // Readable when a newcomer waits.
  int descriptor() const { return listener_.get(); }
  void serve_joining_launcher() const;

 private:
  bool receive_from(const Descriptor& connection, SharedFile& fabric);

  int fabric_;
  Descriptor listener_;
};

}  // namespace cqpoll::mock
