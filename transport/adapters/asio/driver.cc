#include <memory>

#include "cqpoll/asio.h"
#include "transport/adapters/asio/context_poller.h"
#include "transport/adapters/asio/context_service.h"

namespace cqpoll::asio {

Driver::Driver(boost::asio::io_context& context, const PollerGroupOptions& options)
    : poller_(detail::make_uninherited<detail::ContextPoller>(context, options)) {
  detail::ContextService::of(context).set_poller(poller_);
  poller_->start();
}

Driver::~Driver() { poller_->stop(); }

PollerHandle Driver::poller() const { return poller_->handle(); }

}  // namespace cqpoll::asio
