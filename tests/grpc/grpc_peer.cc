// One side of a gRPC conversation, for test_grpc_processes.py:  grpc_peer [--plain] [--urma_*] ROLE [ARGUMENT]
//
//   serve ADDRESS   prints its address, then for each line of input the back ends of its connections; if the line is
//                   "fork", it first starts a child that lives until the input ends
//   call TARGET     for each line of input, which is a size, "try" or "wait", makes a call and prints how it ended
//   default         makes one call with cqpoll as the default engine, and shuts that engine down
//   exit HOW        ends the process in the midst of traffic
//   fork            forks in the midst of traffic
#include <cqpoll/flags.h>
#include <cqpoll/grpc.h>
#include <gflags/gflags.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <iostream>
#include <optional>
#include <thread>

#include "tests/grpc/mirror_service.h"

DEFINE_bool(plain, false, "Do not use cqpoll");
DEFINE_string(proxy, "", "An HTTP proxy for the calls");

namespace cqpoll::test {
namespace {

struct Process {
  Process() {
    if (FLAGS_plain) return;
    engine.emplace(Transport(runtime.emplace(options_from_flags()), transport_options_from_flags()));
  }

  std::string serve(const std::string& address) {
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    if (engine) builder.SetEventEngine(*engine);
    int port = 0;
    server = builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port)
                 .RegisterService(&service)
                 .BuildAndStart();
    if (!server) throw std::runtime_error("cannot serve");
    return "127.0.0.1:" + std::to_string(port);
  }

  void connect(const std::string& target) {
    grpc::ChannelArguments arguments = test_arguments();
    if (!FLAGS_proxy.empty()) {
      arguments = {};
      arguments.SetString(GRPC_ARG_HTTP_PROXY, FLAGS_proxy);
    }
    stub = Mirror::NewStub(grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(),
                                                     engine ? engine->channel_arguments(arguments) : arguments));
  }

  std::string backends() const {
    std::string names;
    for (const GrpcConnection& each : engine ? engine->connections() : std::vector<GrpcConnection>()) {
      names += " " + each.info.backend;
    }
    return names;
  }

  std::optional<Runtime> runtime;
  std::optional<GrpcEngine> engine;
  MirrorService service;
  std::unique_ptr<grpc::Server> server;
  std::unique_ptr<Mirror::Stub> stub;
};

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

void serve(const std::string& address) {
  Process process;
  std::cout << process.serve(address) << std::endl;
  for (std::string line; std::getline(std::cin, line);) {
    if (line == "fork" && ::fork() == 0) {
      pollfd input{STDIN_FILENO, 0, 0};  // a hang-up is always reported
      ::poll(&input, 1, -1);
      ::_exit(0);
    }
    std::cout << "has" << process.backends() << std::endl;
  }
}

// Waits in a stream for a message that never comes.
grpc::Status wait_for_end(Mirror::Stub& stub) {
  PatientContext context;
  context.set_wait_for_ready(true);
  const auto stream = stub.EchoEach(&context);
  Text text;
  if (stream->Write(text) && stream->Read(&text)) std::cout << "waiting" << std::endl;
  stream->Read(&text);
  return stream->Finish();
}

void call(const std::string& target) {
  Process process;
  process.connect(target);
  for (std::string line; std::getline(std::cin, line);) {
    const grpc::Status status = line == "wait"  ? wait_for_end(*process.stub)
                                : line == "try" ? echo(*process.stub)
                                                : echo_when_ready(*process.stub, std::string(std::stoul(line), 'x'));
    if (status.ok()) {
      std::cout << "ok" << process.backends() << std::endl;
    } else {
      std::cout << (status.error_code() == grpc::UNAVAILABLE ? "unavailable: " : "failed: ") << status.error_message()
                << std::endl;
    }
  }
}

// Keeps a call going until the connection ends or `stop` is requested.
std::jthread start_traffic(Mirror::Stub& stub) {
  require(echo(stub).ok(), "the first call has failed");
  return std::jthread([&stub](const std::stop_token& stop) {
    while (!stop.stop_requested() && echo(stub, std::string(100'000, 'x')).ok()) {
    }
  });
}

// With "statics", the server, the channel and the caller are all destroyed after the pollers have stopped.
void exit_during_traffic(const std::string& how) {
  static std::optional<Process> destroyed;
  static std::jthread caller;
  static Process* const process = how == "statics" ? &destroyed.emplace() : new Process;
  process->service.on_echo = [](grpc::ServerContext&, const std::string& text) {
    if (text == "exit") std::exit(7);
  };
  process->connect(process->serve("127.0.0.1:0"));
  caller = start_traffic(*process->stub);
  for (int i = 0; i < 3; ++i) require(echo(*process->stub).ok(), "a call has failed");
  if (how == "handler") {
    echo(*process->stub, "exit");
    ::pause();
  }
  std::exit(7);
}

// gRPC's own objects are of no use in a child, and destroying them would wait for threads that it does not have.
void fork_during_traffic() {
  Process process;
  process.connect(process.serve("127.0.0.1:0"));
  const std::jthread caller = start_traffic(*process.stub);
  std::optional<GrpcEngine> unshared(std::in_place);  // the child drops the last reference to this one
  for (int round = 0; round < 10; ++round) {
    const pid_t child = ::fork();
    if (child == 0) {
      const bool has_no_connections = process.engine->connections().empty();
      unshared.reset();
      process.engine.reset();
      process.runtime.reset();
      std::exit(has_no_connections ? 7 : 1);
    }
    int status = 0;
    require(::waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 7, "a child failed");
    require(echo(*process.stub).ok(), "a call has failed after the fork");
  }
  std::cout << "has" << process.backends() << std::endl;
}

// It is run with --plain, so nothing else names an engine.
void use_default_engine() {
  grpc_event_engine::experimental::SetDefaultEventEngine(GrpcEngine());
  {
    Process process;
    process.connect(process.serve("127.0.0.1:0"));
    require(echo(*process.stub).ok(), "the call has failed");
  }
  grpc_event_engine::experimental::ShutdownDefaultEventEngine();
}

}  // namespace
}  // namespace cqpoll::test

int main(int argc, char** argv) try {
  using namespace cqpoll::test;
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  const std::map<std::string, void (*)(const std::string&)> roles{
      {"serve", serve},
      {"call", call},
      {"default", [](const std::string&) { use_default_engine(); }},
      {"exit", exit_during_traffic},
      {"fork", [](const std::string&) { fork_during_traffic(); }}};
  roles.at(argc > 1 ? argv[1] : "")(argc > 2 ? argv[2] : "");
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
