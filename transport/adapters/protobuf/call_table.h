#pragma once

#include <bitset>
#include <boost/intrusive/list.hpp>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <typeinfo>

#include "cqpoll/protobuf.h"
#include "transport/adapters/protobuf/outbox.h"

namespace cqpoll::detail {

struct Replica;

inline constexpr std::size_t kMaxReplicas = 64;
using ReplicaSet = std::bitset<kMaxReplicas>;  // by Replica::index

// The arguments of CallMethod() through which the application learns how a call ended. The application owns them, and
// they may be gone once `done` has run.
struct CallCompletion {
  google::protobuf::RpcController* controller = nullptr;  // may be null, or of a class other than rpc::Controller
  google::protobuf::Message* response = nullptr;
  google::protobuf::Closure* done = nullptr;
  // The same as `controller` if that is an rpc::Controller, and otherwise null.
  rpc::Controller* own_controller = controller != nullptr && typeid(*controller) == typeid(rpc::Controller)
                                        ? static_cast<rpc::Controller*>(controller)
                                        : nullptr;
};

// A channel's unfinished calls, by id. Slots are reused, so the table stops allocating once it has grown. The owner
// must lock around every call.
class CallTable {
 public:
  // The hook is the owner's, for a list of the calls that wait to be sent or to be failed. The table uses it for a slot
  // that is free.
  struct Call : boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
    // The low 32 bits are the index of the slot. The high 32 bits count the table's calls, so that a late reply does
    // not match a newer call.
    std::uint64_t id = 0;
    bool is_live = false;            // false while the slot is free, and once the owner has decided to fail the call
    bool is_plain = true;            // see Contents
    bool may_have_run = false;       // it is set when the owner decides to fail the call
    std::uint8_t method_number = 0;  // see MethodNumbers; 0 means none
    RpcStream stream = RpcStream::ordinary;
    Replica* replica = nullptr;  // the one whose answer the call is waiting for
    CallCompletion completion;
    Message request;  // it may be empty once the request has been sent
    std::chrono::steady_clock::time_point deadline;
    // The replicas that have refused the call, and the latest refusal, with which it fails if no other takes it.
    ReplicaSet refused_by;
    std::optional<Error> refusal;
    std::int32_t application_code = 0;
  };
  using List = boost::intrusive::list<Call, boost::intrusive::constant_time_size<false>>;

  std::size_t size() const { return size_; }
  // Returns a live call with a new id. It has not been sent or refused, and the caller fills in the rest.
  Call& add();
  // Returns null if no live call has this id.
  Call* find(std::uint64_t id);
  // Frees the slot of a call whose request has been taken. This never allocates, and it shrinks a large table that has
  // become empty.
  void remove(Call& call) noexcept;

  // Iteration visits the free slots too, so check `is_live`.
  auto begin() { return slots_.begin(); }
  auto end() { return slots_.end(); }

 private:
  std::deque<Call> slots_;
  List free_slots_;
  std::size_t size_ = 0;
  std::uint32_t calls_added_ = 0;
};

}  // namespace cqpoll::detail
