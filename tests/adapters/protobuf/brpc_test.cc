// cqpoll's server and channel against a stand-in for brpc. These tests choose their own back ends.
#include "tests/adapters/protobuf/brpc_peer.h"
#include "tests/adapters/protobuf/fixture.h"
#include "tests/transport/socket.h"

namespace cqpoll::test {
namespace {

using brpc::big_endian;
using brpc::Fields;
using brpc::Frame;

std::string payload_of(const std::string& text) { return Fields{.strings = {{1, text}}}.serialise(); }
Frame echo_request(std::uint64_t id, const std::string& text) {
  return Frame::request(id, "example.Echoing", "Echo", payload_of(text));
}

struct Brpc : OnMock {
  void serve(const TransportOptions& options = {.max_message_size = 4 << 20}, const rpc::ServerOptions& limits = {}) {
    server.reset();
    host.emplace(AsGiven{options});
    server.emplace(host->transport, kAnyPort, std::vector<google::protobuf::Service*>{&service}, rpc::kInline, limits);
  }
  // Version 0 stands for TCP.
  std::unique_ptr<brpc::Peer> dial(int version = 0, brpc::Hello hello = {}) const {
    auto peer = std::make_unique<brpc::Peer>(Socket(server->address()).duplicate());
    if (version == 0) return peer;
    hello.version = version;
    peer->write_socket(peer->offer(hello).serialise());
    const brpc::Hello reply = peer->read_hello();
    EXPECT_EQ(reply.version, version);
    peer->use_rdma(reply);
    peer->write_socket(big_endian(1, 4));
    return peer;
  }
  static Frame answer_to(brpc::Peer& peer, const Frame& request) {
    peer.write(request.serialise());
    return peer.read_frame();
  }
  static bool echoes(brpc::Peer& peer) { return answer_to(peer, echo_request(1, "x")).payload == payload_of("x"); }

  // The other role: the stand-in is the server.
  void open_channel(const TransportOptions& options = {}, std::optional<milliseconds> timeout = kPatience) {
    channel.reset();
    host.emplace(AsGiven{options});
    channel.emplace(
        host->transport, listener.address(),
        rpc::ChannelOptions{.connect = {.timeout = timeout, .wire = Wire::brpc}, .probe_interval = kPatience});
  }
  std::unique_ptr<brpc::Peer> accept(bool uses_rdma) const {
    auto peer = std::make_unique<brpc::Peer>(listener.accept());
    if (uses_rdma) {
      const brpc::Hello theirs = peer->read_hello();
      const brpc::Hello own = peer->offer({.lid = 1});  // as on irdma
      peer->use_rdma(theirs);
      peer->write_socket(own.serialise());
      EXPECT_EQ(peer->read_socket(4), big_endian(1, 4));
    }
    peer->write(Frame::response(peer->read_frame().meta.number(4), 1001).serialise());  // for the probe
    return peer;
  }

  Puppet service;
  const Socket listener;
  std::optional<Host> host;
  std::optional<rpc::Server> server;
  std::optional<rpc::Channel> channel;
};

struct BrpcClient : Brpc, testing::WithParamInterface<int> {};
INSTANTIATE_TEST_SUITE_P(Handshake, BrpcClient, testing::Values(0, 2, 3));

TEST_P(BrpcClient, IsAnsweredBesideOurOwnHoweverItsBytesAreCut) {
  serve();
  const auto peer = dial(GetParam(), {.lid = 1});
  Frame request = echo_request(-2ULL, random_text(20'000, 1));
  request.attachment = random_text(1'000'000, 2);
  request.meta.strings.emplace(9, Fields{.strings = {{1, "key"}, {2, "value"}}}.serialise());
  request.meta.strings.emplace(7, "credentials that a server without an authenticator ignores");
  const Frame reply = answer_to(*peer, request);
  EXPECT_TRUE(reply.payload == request.payload && reply.attachment == request.attachment);
  EXPECT_EQ(reply.meta.number(4), -2ULL);
  EXPECT_EQ(reply.meta.string(9), request.meta.string(9));

  std::string bytes;
  for (std::uint64_t id = 0; id < 30; ++id)
    bytes += Frame::request(id, "Echoing", "Echo", payload_of(std::to_string(id))).serialise();
  for (std::size_t offset = 0, length = 1; offset < bytes.size(); offset += length++)
    peer->write(bytes.substr(offset, length));
  for (std::uint64_t id = 0; id < 30; ++id) EXPECT_EQ(peer->read_frame().payload, payload_of(std::to_string(id)));
  EXPECT_EQ(host->transport.stats().connections.at(0).backend, GetParam() == 0 ? "tcp" : "verbs");

  rpc::Channel own(host->transport, server->address());
  EXPECT_EQ(Call(own, "x").reply(), "x");
}

TEST_P(BrpcClient, GetsBrpcsErrorsAndKeepsItsConnection) {
  serve({.max_message_size = 4 << 20}, {.max_total_calls = 1});
  const auto peer = dial(GetParam());
  EXPECT_EQ(answer_to(*peer, Frame::request(1, "example.Other", "Echo", "")).error_code(), 1001);
  EXPECT_EQ(answer_to(*peer, Frame::request(1, "Echoing", "Other", "")).error_code(), 1002);
  EXPECT_EQ(answer_to(*peer, Frame::request(1, "example.Echoing", "Echo", "\x0a\x7f")).error_code(), 1003);
  const std::string long_field = Fields{.strings = {{2, std::string(300'000, 'x')}}}.serialise();
  for (const auto& [fields, words] :
       std::initializer_list<std::pair<Fields, std::string>>{{{{{3, 1}}}, "compression"},
                                                             {{{{10, 1}}}, "content type"},
                                                             {{{{11, 1}}}, "checksum"},
                                                             {{{{5, 99}}}, "attachment_size"},
                                                             {{{{5, -1}}}, "attachment_size"},
                                                             {{{}, {{8, ""}}}, "streaming"},
                                                             {{{}, {{6, ""}}}, "chunks"},
                                                             {{{}, {{9, long_field}}}, "user fields"}}) {
    Frame request = echo_request(1, "x");
    request.meta.numbers.merge(Fields(fields).numbers);
    request.meta.strings.merge(Fields(fields).strings);
    const Frame reply = answer_to(*peer, request);
    EXPECT_TRUE(reply.error_code() == 1003 && reply.error_text().find(words) != std::string::npos)
        << reply.error_text();
  }
  EXPECT_EQ(service.calls, 0);

  Frame slow = echo_request(2, "wait");
  slow.meta.strings.find(1)->second += Fields{{{8, 60'000}}}.serialise();
  peer->write(slow.serialise());
  const Puppet::Request request = service.waiting.take();
  EXPECT_LE(request.controller->deadline().value() - rpc::Controller::Clock::now(), milliseconds(60'000));
  EXPECT_EQ(answer_to(*peer, echo_request(3, "x")).error_code(), 2004);
  request.controller->fail(4004, "no such key");
  request.done->Run();
  const Frame failure = peer->read_frame();
  EXPECT_TRUE(failure.error_code() == 4004 && failure.error_text() == "no such key" && failure.meta.number(4) == 2);
}

TEST_P(BrpcClient, LosesItsConnectionForBytesThatAreNoRequest) {
  serve();
  const std::string header_of_too_much = "PRPC" + big_endian(4 << 20, 4) + big_endian(0, 4);
  const std::string meta_beyond_body = "PRPC" + big_endian(1, 4) + big_endian(2, 4) + "x";
  const std::string broken_meta = "PRPC" + big_endian(2, 4) + big_endian(2, 4) + "\x0a\x05";
  for (const std::string& bytes : {std::string("STRM and what follows"), header_of_too_much, meta_beyond_body,
                                   broken_meta, Frame::response(1, 0).serialise()}) {
    const auto peer = dial(GetParam());
    ASSERT_TRUE(echoes(*peer));
    peer->write(bytes);
    EXPECT_TRUE(peer->is_hung_up());
  }
}

TEST_P(BrpcClient, ThatLeavesHasItsCallsCancelled) {
  serve();
  auto peer = dial(GetParam());
  peer->write(echo_request(1, "wait").serialise());
  const Puppet::Request request = service.waiting.take();
  Raise notified;
  request.controller->NotifyOnCancel(&notified);
  peer.reset();
  notified.signal.wait();
  request.done->Run();
}

// Each request is 100 bytes, and its reply 200 KB.
TEST_P(BrpcClient, ThatReadsNothingIsHeldBackAndLosesNothing) {
  const std::size_t count = GetParam() == 0 ? 150 : 12;  // the kernel's buffers take many replies
  serve({.send_queue_bytes = 100'000, .peer_timeout = kPatience});
  const auto peer = dial(GetParam());
  std::string bytes;
  for (std::uint64_t id = 0; id < count; ++id) bytes += echo_request(id, "large").serialise();
  peer->write(bytes);
  ASSERT_TRUE(comes_true([&] { return service.calls != 0; }));
  host->runtime.group().pollers()[0].synchronize();
  EXPECT_LT(service.calls, count / 2);
  for (std::uint64_t id = 0; id < count; ++id) ASSERT_EQ(peer->read_frame().meta.number(4), id);
}

// TCP has no credits, so the server has to stop reading.
TEST_F(Brpc, FloodOfAPausedClientStaysInTheKernel) {
  constexpr std::size_t kFarAboveItsBuffers = 64 << 20;
  serve({.send_queue_bytes = 100'000, .peer_timeout = kPatience});
  const int socket = Socket(server->address()).duplicate();
  const brpc::Peer peer(socket);
  Frame request = echo_request(1, "large");
  request.attachment.resize(10'000);
  const std::string bytes = request.serialise();
  std::size_t written = 0;
  for (int refusals = 0; refusals < 100 && written < kFarAboveItsBuffers;) {
    const std::string_view rest = std::string_view(bytes).substr(written % bytes.size());
    const ssize_t count = ::send(socket, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    refusals = count > 0 || service.calls == 0 ? 0 : refusals + 1;
    written += static_cast<std::size_t>(std::max<ssize_t>(count, 0));
    if (count < 0) host->runtime.group().pollers()[0].synchronize();
  }
  EXPECT_LT(written, kFarAboveItsBuffers);
  EXPECT_EQ(host->transport.stats().connections.size(), 1);
}

TEST_F(Brpc, ClientsThatComeOneByOneAreSpreadOverThePollers) {
  const Host two_pollers(Waiting::event, {}, 2);
  const Host client(Waiting::event);
  Observer observer;
  const Listener both = two_pollers.listen(observer, {.takes_brpc = true});
  for (const PollerHandle& expected : two_pollers.runtime.group().pollers()) {
    const Connection connection = client.transport.connect(both.address(), {}, {.wire = Wire::brpc});
    Mailbox<bool> is_there;
    observer.opened.take().poller().post([&] { is_there.put(expected.is_current()); });
    EXPECT_TRUE(is_there.take());
  }
}

TEST_F(Brpc, EveryAdvertisedBufferIsPostedAndBytesMayOvertakeTheWord) {
  serve();
  const auto peer = dial();
  peer->write_socket(peer->offer({.send_depth = 4096}).serialise());
  const brpc::Hello reply = peer->read_hello();
  peer->use_rdma(reply);
  Blockade polls_nothing(host->runtime.group().pollers()[0]);
  const std::string bytes = echo_request(1, std::string(1000, 'x')).serialise();
  for (int spare = 0; spare < 3; ++spare) ASSERT_TRUE(peer->try_send("", 0));
  ASSERT_EQ(peer->window(), reply.receive_depth - 3);
  const std::size_t sent = peer->window();
  for (std::size_t offset = 0; offset < sent; ++offset) peer->write(bytes.substr(offset, 1));
  polls_nothing.release();
  peer->write(bytes.substr(sent));
  EXPECT_EQ(peer->read_frame().payload, payload_of(std::string(1000, 'x')));
  peer->write_socket(big_endian(1, 4));
  EXPECT_TRUE(echoes(*peer));
}

TEST_F(Brpc, ClientThatBreaksTheRulesOfCreditsIsDropped) {
  serve({.send_queue_bytes = 1000});
  const auto generous = dial(2);
  generous->try_send("", 1);
  EXPECT_TRUE(generous->is_hung_up());

  // Its replies have nowhere to go, so the server pauses it.
  const auto greedy = dial(2);
  for (int count = 0; count < 100 && greedy->try_send(echo_request(1, "large").serialise(), 0);) ++count;
  EXPECT_TRUE(greedy->is_hung_up());
  EXPECT_TRUE(comes_true([&] { return host->transport.stats().failures["the peer broke the protocol"] == 2; }));
}

TEST_F(Brpc, FrozenClientIsDroppedOnceItsRepliesHaveWaitedForThePeerTimeout) {
  serve({.peer_timeout = milliseconds(1000)});
  const auto peer = dial(2);
  peer->write(echo_request(1, "large").serialise());
  EXPECT_TRUE(peer->is_hung_up());
}

TEST_F(Brpc, ServerDeclinesRdmaThatItCannotUseAndGoesOnOverTheSocket) {
  const auto goes_on_over_tcp = [&](brpc::Hello hello, bool is_declined) {
    const auto peer = dial();
    peer->write_socket(peer->offer(hello).serialise());
    EXPECT_EQ(peer->read_hello().declines, is_declined);
    peer->write_socket(big_endian(0, 4) + echo_request(1, "x").serialise());
    return peer->read_frame().payload == payload_of("x");
  };
  serve();
  EXPECT_TRUE(goes_on_over_tcp({}, false));
  EXPECT_TRUE(goes_on_over_tcp({.declines = true}, true));
  EXPECT_TRUE(goes_on_over_tcp({.version = 3, .block_size = 1023}, true));
  EXPECT_TRUE(goes_on_over_tcp({.send_depth = 15}, true));
  for (const TransportOptions& options :
       {TransportOptions{.backend = Backend::tcp}, {.sq_size = 8}, {.rq_size = 4096, .buffer_size = 65'536}}) {
    serve(options);
    EXPECT_TRUE(goes_on_over_tcp({.version = 3}, true));
  }

  const auto insistent = dial();
  insistent->write_socket(insistent->offer().serialise());
  insistent->read_hello();
  insistent->write_socket(big_endian(1, 4));
  EXPECT_TRUE(insistent->is_hung_up());
}

TEST_F(Brpc, HelloMayBeLongerButNotMalformed) {
  serve();
  const auto peer = dial();
  peer->write_socket(peer->offer().serialise().replace(4, 2, big_endian(4096, 2)) + std::string(4056, 'x'));
  peer->use_rdma(peer->read_hello());
  peer->write_socket(big_endian(1, 4));
  EXPECT_TRUE(echoes(*peer));
  peer->write_socket("x");
  EXPECT_TRUE(peer->is_hung_up());
  for (const std::string& hello :
       {"RDMA" + big_endian(39, 2) + "xx", "RDMA" + big_endian(4097, 2) + "xx", "RDM3" + big_endian(0, 4),
        "RDM3" + big_endian(8193, 4), "RDM3" + big_endian(2, 4) + "\x2a\x10"}) {
    const auto broken = dial();
    broken->write_socket(hello);
    EXPECT_TRUE(broken->is_hung_up());
  }
}

TEST_F(Brpc, ListenersRulesHoldForItsClientsToo) {
  const auto is_refused = [&] {
    const auto peer = dial();
    peer->write(echo_request(1, "x").serialise());
    return peer->is_hung_up();
  };
  serve({.backend = Backend::verbs});
  EXPECT_TRUE(is_refused());
  serve({}, {.listen = {.screen = [](const std::string&, std::string_view data) {
               return data.empty() ? std::optional("no token") : std::nullopt;
             }}});
  EXPECT_TRUE(is_refused());

  Mailbox<std::string> foreign;
  const auto on_foreign = [&](const OpenSocket& socket) {
    ::close(socket.fd);
    foreign.put(socket.bytes_read);
  };
  serve({}, {.listen = {.on_foreign = on_foreign}});
  EXPECT_TRUE(is_refused() && foreign.take().starts_with("PRPC"));
  serve({}, {.listen = {.on_foreign = on_foreign, .takes_brpc = true}});
  EXPECT_TRUE(echoes(*dial()));
  const Socket unclear(server->address());
  unclear.write("P");
  EXPECT_TRUE(echoes(*dial()));
  unclear.write("OST");
  EXPECT_EQ(foreign.take(), "POST");
  EXPECT_EQ(service.calls, 2);
}

struct BrpcServer : Brpc, testing::WithParamInterface<bool> {};
INSTANTIATE_TEST_SUITE_P(UsesRdma, BrpcServer, testing::Bool());

TEST_P(BrpcServer, GetsAWholeRequestAndItsAnswersAreUnderstood) {
  open_channel({.backend = GetParam() ? Backend::verbs : Backend::tcp});
  const auto peer = accept(GetParam());
  Call call(*channel, "text", {Message(random_text(1'000'000, 1)), {{"key", "value"}}});
  const Frame request = peer->read_frame();
  const Fields names = Fields::parse(request.meta.string(1));
  EXPECT_TRUE(names.string(1) == "example.Echoing" && names.string(2) == "Echo" && names.numbers.empty());
  Frame reply = Frame::response(request.meta.number(4), 0, request.payload);
  reply.attachment = request.attachment;
  reply.meta.strings.emplace(9, request.meta.string(9));
  peer->write(reply.serialise());
  EXPECT_EQ(call.reply(), "text");
  EXPECT_TRUE(call.controller.response_attachment().to_string() == random_text(1'000'000, 1));
  EXPECT_EQ(call.controller.response_metadata(), call.controller.request_metadata());

  Call compressed(*channel, "x", kPatience);
  const Frame timed = peer->read_frame();
  EXPECT_EQ(Fields::parse(timed.meta.string(1)).number(8), milliseconds(kPatience).count());
  reply = Frame::response(timed.meta.number(4), 0, timed.payload);
  reply.meta.numbers[3] = 2;
  peer->write(reply.serialise());
  EXPECT_TRUE(says(compressed.outcome(), Errc::protocol_error, "compression"));

  for (const auto& [number, code, may_have_run] :
       std::initializer_list<std::tuple<int, Errc, bool>>{{1001, Errc::no_such_method, false},
                                                          {1002, Errc::no_such_method, false},
                                                          {1003, Errc::call_failed, true},
                                                          {1008, Errc::timed_out, true},
                                                          {1011, Errc::overloaded, false},
                                                          {2001, Errc::call_failed, true},
                                                          {2004, Errc::overloaded, false},
                                                          {-1, Errc::call_failed, true},
                                                          {2003, Errc::draining, false}}) {
    Call failed(*channel, "x");
    peer->write(Frame::response(peer->read_frame().meta.number(4), number).serialise());
    EXPECT_TRUE(says(failed.outcome(), code, "brpc's text"));
    EXPECT_EQ(failed.controller.application_code(), number);
    EXPECT_EQ(failed.controller.may_have_run(), may_have_run) << number;
  }
  EXPECT_TRUE(peer->is_hung_up()) << "the channel stays with a server that is stopping";
}

TEST_P(BrpcServer, ThatDiesOrSendsNonsenseFailsItsCalls) {
  open_channel({.backend = GetParam() ? Backend::verbs : Backend::tcp});
  for (const Errc code : {Errc::peer_lost, Errc::protocol_error}) {
    Call call(*channel, "x");
    auto peer = accept(GetParam());
    peer->read_frame();
    code == Errc::peer_lost ? peer.reset() : peer->write("HTTP/1.1 400 Bad Request");
    EXPECT_EQ(call.outcome().code(), code);
    EXPECT_TRUE(call.controller.may_have_run());
  }
}

TEST_F(Brpc, ChannelDialsAgainWithoutAHelloIfRdmaFails) {
  const std::map<std::string, std::function<void(std::unique_ptr<brpc::Peer>&)>> servers{
      {"hung up", [](auto& peer) { peer.reset(); }},
      {"does not answer", [](auto&) {}},
      {"declines",
       [](auto& peer) {
         peer->write_socket(brpc::Hello{.declines = true}.serialise());
         EXPECT_EQ(peer->read_socket(4), big_endian(0, 4));
       }},
      {"does not work", [](auto& peer) {
         peer->write_socket(peer->offer().serialise());
         EXPECT_EQ(peer->read_socket(4), big_endian(0, 4));
       }}};
  for (const auto& [reason, behave] : servers) {
    open_channel({}, milliseconds(4000));
    auto first = std::make_unique<brpc::Peer>(listener.accept());
    first->read_hello();
    behave(first);
    const auto second = accept(false);
    ASSERT_TRUE(comes_true([&] { return channel->info().backend == "tcp"; }));
    EXPECT_NE(channel->info().fallback_reason.find(reason), std::string::npos) << channel->info().fallback_reason;
  }
}

TEST_F(Brpc, ChannelThatRequiresRdmaSaysWhyItHasNone) {
  open_channel({.backend = Backend::verbs});
  Call call(*channel, "x");
  const brpc::Peer peer(listener.accept());
  peer.read_hello();
  peer.write_socket(brpc::Hello{.declines = true}.serialise());
  EXPECT_TRUE(says(call.outcome(), Errc::refused, "declines RDMA"));
  EXPECT_TRUE(
      says(error_of([&] { open_channel({.backend = Backend::shm}); }), Errc::no_device, "only on verbs and TCP"));
  const auto with_data = [&] {
    rpc::Channel(host->transport, listener.address(), {.connect = {.data = "x", .wire = Wire::brpc}});
  };
  EXPECT_TRUE(says(error_of(with_data), Errc::invalid_option, "metadata"));
}

}  // namespace
}  // namespace cqpoll::test
