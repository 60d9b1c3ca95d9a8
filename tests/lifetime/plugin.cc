// A plug-in with its own copy of cqpoll. It connects while it is being loaded, and leaves traffic running.
#include "cqpoll/transport.h"

namespace {

void bounce(cqpoll::Connection& peer, cqpoll::Message message) { peer.send(std::move(message)); }

const cqpoll::Runtime runtime;
const cqpoll::Transport transport(runtime);
const cqpoll::Listener listener = transport.listen("127.0.0.1:0", bounce);
const cqpoll::Connection connection = transport.connect(listener.address(), {.on_message = bounce});

}  // namespace

extern "C" bool start_echoing() { return !connection.send("for ever"); }
