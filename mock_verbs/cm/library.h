#pragma once

#include "mock_verbs/cm/channel.h"
#include "mock_verbs/cm/id.h"
#include "mock_verbs/cm/library_core.h"
#include "mock_verbs/front/tracked.h"

// The librdmacm front end. Like the real library, it drives queue pairs through the public verbs, which take the
// control lock themselves. So this front end holds the control lock only around its own calls into the engine.
namespace cqpoll::mock::cm {

// Everything that librdmacm keeps for one process on one fabric. A program may use the library's contexts for as long
// as it likes, so a Library lasts until the process moves to another fabric.
class Library final : public LibraryCore {
 public:
  // Returns the library of the fabric that the environment names, and creates it if necessary. Any thread may call
  // this. Throws ENODEV if no device can be opened.
  static Library& current();

  // The control lock guards both lists.
  ObjectList<Channel> channels;
  ObjectList<Id> ids;
};

inline Library& library_of(const Channel& channel) { return static_cast<Library&>(*channel.library); }
inline Library& library_of(const Id& id) { return static_cast<Library&>(*id.library); }

}  // namespace cqpoll::mock::cm
