// A replicated key-value store. Run it with: cqpoll mock -- example_key_value
//
// It writes a value to three replicas, and reads it back while they leave one by one.
#include <cqpoll/flags.h>
#include <gflags/gflags.h>

#include <csignal>
#include <deque>
#include <iostream>
#include <numeric>

#include "examples/key_value/replica.h"

DEFINE_string(listen, "", "Run only one server, on HOST:PORT. SIGINT or SIGTERM drains it");

namespace {

using namespace std::chrono_literals;
namespace rpc = cqpoll::rpc;

void put(rpc::Channel& channel, const std::string& name, cqpoll::Message value) {
  example::Key key;
  example::Version version;
  key.set_key(name);
  rpc::Controller controller;
  controller.request_attachment() = std::move(value);
  controller.request_metadata()["request-id"] = "42";
  example::KeyValue::Stub(&channel).Put(&controller, &key, &version, nullptr);
  if (controller.Failed()) throw controller.error();
}

// Returns a line that says what came of it.
std::string get(rpc::Channel& channel, const std::string& name, const std::string& expected) {
  example::Key key;
  example::Version version;
  key.set_key(name);
  rpc::Controller controller;
  example::KeyValue::Stub(&channel).Get(&controller, &key, &version, nullptr);
  if (controller.application_code() == example::NO_SUCH_KEY) return "not found";
  if (controller.Failed() && !controller.may_have_run()) return "safe to try again: " + controller.ErrorText();
  if (controller.Failed()) throw controller.error();
  if (controller.response_attachment().to_string() != expected) throw std::runtime_error("the value has changed");
  return std::to_string(expected.size()) + " bytes, written by " + controller.response_metadata()["written-by"];
}

void demonstrate(const cqpoll::Transport& transport) {
  std::deque<example::Replica> replicas;
  std::vector<std::string> addresses;
  while (replicas.size() < 3) addresses.push_back(replicas.emplace_back(transport, "127.0.0.1:0").address());

  static std::string value(16 << 20, ' ');  // static, so that it outlives whatever still refers to it
  std::iota(value.begin(), value.end(), 'a');
  const std::span bytes = std::as_bytes(std::span(value));
  const cqpoll::Memory memory = transport.register_memory(bytes);
  for (const std::string& address : addresses) {
    rpc::Channel writer(transport, address, {.timeout = 60s, .connect = {.data = "writer"}});
    put(writer, "large", memory.message(bytes));
  }

  rpc::Channel as_brpc(transport, addresses[0], {.timeout = 60s, .connect = {.wire = cqpoll::Wire::brpc}});
  std::cout << "on brpc's wire: " << get(as_brpc, "large", value) << '\n';

  rpc::Channel reader(transport, rpc::Replicas{addresses}, {.timeout = 60s});
  std::cout << "another key: " << get(reader, "other", "") << '\n';
  for (std::size_t left = replicas.size(); left > 0; --left) {
    std::cout << "with " << left << " up: " << get(reader, "large", value) << '\n';
    replicas[left - 1].leave();
  }
  std::cout << "with 0 up: " << get(reader, "large", value) << '\n' << replicas[0].metrics_page();
}

void serve(const cqpoll::Transport& transport) {
  sigset_t signals;
  ::sigemptyset(&signals);
  ::sigaddset(&signals, SIGINT);
  ::sigaddset(&signals, SIGTERM);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);  // the workers inherit this

  example::Replica replica(transport, FLAGS_listen);
  std::cout << "listening on " << replica.address() << std::endl;
  int signal = 0;
  ::sigwait(&signals, &signal);
  replica.leave();
  std::cout << replica.metrics_page();
}

}  // namespace

int main(int argc, char** argv) try {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  if (argc != 1) throw std::runtime_error("usage: example_key_value [--listen=HOST:PORT] [--urma_*]");
  const cqpoll::Runtime runtime(cqpoll::options_from_flags());
  const cqpoll::Transport transport(runtime, cqpoll::transport_options_from_flags());
  FLAGS_listen.empty() ? demonstrate(transport) : serve(transport);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
