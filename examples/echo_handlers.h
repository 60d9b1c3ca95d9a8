#pragma once

#include <cqpoll/connection.h>

#include <deque>
#include <memory>

// Makes the handlers for one accepted connection. They all run on that connection's poller thread.
inline cqpoll::Handlers echo_handlers(cqpoll::Connection& /*peer*/) {
  const auto replies = std::make_shared<std::deque<cqpoll::Message>>();
  const auto send_replies = [replies](cqpoll::Connection& peer) {
    for (; !replies->empty(); replies->pop_front()) {
      // If the send queue is full, keep the reply and pause the client until on_writable.
      if (peer.send(std::move(replies->front())) == cqpoll::Errc::would_block) return peer.pause();
    }
    peer.resume();
  };
  const auto on_message = [replies, send_replies](cqpoll::Connection& peer, cqpoll::Message request) {
    replies->push_back(std::move(request));
    send_replies(peer);
  };
  return {.on_message = on_message, .on_writable = send_replies};
}
