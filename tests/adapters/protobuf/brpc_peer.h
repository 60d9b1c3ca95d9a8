#pragma once

// A stand-in for brpc, written from the description of its wire, on plain sockets and verbs. It shares no code with
// cqpoll's side. A call that cannot do its job throws, which fails the running test.
#include <map>
#include <optional>
#include <string>

#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test::brpc {

// The fields of a protobuf by number. A nested protobuf is a string.
struct Fields {
  static Fields parse(const std::string& bytes);
  std::string serialise() const;
  std::uint64_t number(int field) const { return numbers.contains(field) ? numbers.at(field) : 0; }
  std::string string(int field) const { return strings.contains(field) ? strings.find(field)->second : ""; }

  std::map<int, std::uint64_t> numbers{};
  std::multimap<int, std::string> strings{};
};

struct Frame {
  static Frame request(std::uint64_t id, const std::string& service, const std::string& method,
                       const std::string& payload);
  static Frame response(std::uint64_t id, int error_code, const std::string& payload = "");
  std::string serialise() const;
  int error_code() const { return static_cast<int>(Fields::parse(meta.string(2)).number(1)); }
  std::string error_text() const { return Fields::parse(meta.string(2)).string(2); }

  Fields meta;
  std::string payload;
  std::string attachment{};  // serialise() puts its size in the meta
};

struct Hello {
  std::string serialise() const;

  int version = 2;
  bool declines = false;
  std::uint32_t block_size = 1024;
  std::uint32_t send_depth = 16;
  std::uint32_t receive_depth = 16;
  std::uint16_t lid = 0;
  ibv_gid gid{};
  std::uint32_t qp_number = 0;
};

std::string big_endian(std::uint64_t value, std::size_t bytes);

// One end of a connection. It is on TCP until use_rdma().
class Peer {
 public:
  explicit Peer(int socket) : socket_(socket) {}  // which it closes
  Peer(const Peer&) = delete;
  ~Peer();

  void write_socket(const std::string& bytes) const;
  // Returns fewer bytes if the other side has hung up.
  std::string read_socket(std::size_t size) const;
  bool is_hung_up() const { return read_socket(1).empty(); }

  // Makes a QP with all its receives posted, and returns `hello` with its address.
  Hello offer(Hello hello = {});
  Hello read_hello() const;
  void use_rdma(const Hello& other);

  // On RDMA these keep to brpc's credits, never retry on RNR, and wake only for solicited completions.
  void write(const std::string& bytes);
  std::string read(std::size_t size);
  Frame read_frame();
  // Posts one SEND whatever the window says, and returns whether the other side's device has taken it.
  bool try_send(const std::string& bytes, std::uint32_t credits);
  std::uint32_t window() const { return window_; }

 private:
  void post_receive(std::uint64_t slot);
  void await_packets();

  const int socket_;
  std::optional<Device> device_;
  Channel events_;
  Cq sends_;
  Cq receives_;
  Qp qp_;
  Buffer* buffer_ = nullptr;  // the receive slots, and then the space for one SEND
  Hello own_;
  std::optional<Hello> other_;
  std::uint32_t window_ = 0;
  std::uint32_t owed_ = 0;
  std::string input_;
};

}  // namespace cqpoll::test::brpc
