#pragma once

#include <memory>
#include <string>

#include "mock_verbs/fabric/fabric.h"

namespace cqpoll::mock {

// Lets separate launches by one user share a fabric. The name is an abstract socket, and each newcomer is handed both
// the fabric and the listening socket. So the name lasts while any of the launchers does, and leaves no file behind.
class SharedName {
 public:
  // Joins the fabric of that name, or gives the name to `fresh` if there is none.
  SharedName(const std::string& name, std::shared_ptr<Fabric> fresh);

  const std::shared_ptr<Fabric>& fabric() const { return fabric_; }
  // Readable when a newcomer waits.
  int descriptor() const { return listener_.get(); }
  void admit_newcomer() const;

 private:
  bool receive_from(const Descriptor& connection);

  std::shared_ptr<Fabric> fabric_;
  Descriptor listener_;
};

}  // namespace cqpoll::mock
