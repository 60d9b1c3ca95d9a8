#pragma once

#include <boost/asio/execution_context.hpp>
#include <unordered_set>
#include <vector>

#include "transport/adapters/stream/monitor.h"

namespace cqpoll::detail {

class Drive;
class Waitlist;

// What one execution context has of cqpoll's, so that none of it is touched once the context has shut down. Any thread.
class Service final : public boost::asio::execution_context::service {
 public:
  using key_type = Service;
  static inline boost::asio::execution_context::id id;

  // While one exists, a poller is handing operations to the context, whose shutdown waits for it.
  class Handover {
   public:
    explicit Handover(Service& service) : count_(service.handovers_) { ++count_; }
    Handover(const Handover&) = delete;
    ~Handover() { --count_; }

   private:
    std::atomic<int>& count_;
  };

  explicit Service(boost::asio::execution_context& context) : service(context) {}

  std::shared_ptr<Drive> drive() const;
  // Throws Error if it has one.
  void set_drive(const std::shared_ptr<Drive>& drive);

  void add(Waitlist& waitlist);
  void remove(Waitlist& waitlist, const std::shared_ptr<Monitor>& closed);
  // A kernel goes on sending for a socket that is closed. This gives closed streams a moment to do the same.
  void linger();
  bool is_shut_down() const { return is_shut_down_.load(); }

 private:
  void shutdown() override;

  mutable std::mutex mutex_;  // taken before any monitor's
  std::unordered_set<Waitlist*> waitlists_;
  std::vector<std::weak_ptr<Monitor>> closing_;
  std::weak_ptr<Drive> drive_;
  std::atomic<int> handovers_{0};
  std::atomic<bool> is_shut_down_{false};
};

}  // namespace cqpoll::detail
