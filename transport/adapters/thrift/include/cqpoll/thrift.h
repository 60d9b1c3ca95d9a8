#pragma once

// Apache Thrift on cqpoll. The calls block, so do not make them in a poller's callback, or on a thread that has to
// drive the poller. They report failures by throwing TTransportException.
#include <thrift/transport/TServerTransport.h>
#include <thrift/transport/TVirtualTransport.h>

#include <atomic>
#include <mutex>

#include "cqpoll/process.h"
#include "cqpoll/transport.h"

namespace cqpoll::detail {
class AcceptQueue;
class Pipe;
}  // namespace cqpoll::detail

namespace cqpoll::thrift {

// A replacement for TSocket. The socket gathers writes until flush(), so it needs no buffered transport around it.
// One thread may read while another thread writes. No other calls may overlap.
class Socket : public apache::thrift::transport::TVirtualTransport<Socket> {
 public:
  Socket(const Transport& transport, std::string address, ConnectOptions options = {});
  ~Socket() override;

  // After a failure, close() and open() make a new connection.
  void open() override;
  bool isOpen() const override { return pipe_ != nullptr; }
  // Waits up to a second for the bytes that were written to reach the peer. After that they go on in the background.
  void close() override;

  bool peek() override;
  std::uint32_t read(std::uint8_t* bytes, std::uint32_t most);
  void write(const std::uint8_t* bytes, std::uint32_t size);
  void flush() override;

  // The timeouts are in milliseconds, and 0 means no timeout. A dead or frozen peer is detected even without them.
  void setRecvTimeout(int timeout) { read_timeout_ = std::chrono::milliseconds(timeout); }
  void setSendTimeout(int timeout) { write_timeout_ = std::chrono::milliseconds(timeout); }

  const std::string getOrigin() const override { return address_; }
  ConnectionInfo info() const;

 private:
  friend class ServerSocket;

  bool await_data();
  detail::Pipe& pipe() const;

  const Transport transport_;
  const std::string address_;
  const ConnectOptions options_;
  std::shared_ptr<detail::Pipe> pipe_;
  std::shared_ptr<const std::atomic<bool>> is_interrupted_;  // set by the ServerSocket; null on a client
  std::chrono::milliseconds read_timeout_{0};
  std::chrono::milliseconds write_timeout_{0};
  Message unsent_;
};

// A replacement for TServerSocket, for Thrift's simple, threaded and thread-pool servers. Any thread may call.
class ServerSocket : public apache::thrift::transport::TServerTransport {
 public:
  ServerSocket(const Transport& transport, std::string address, ListenOptions options = {});
  ~ServerSocket() override;

  // Does nothing if the socket is listening already, so you may call this before the server does, to learn the address.
  void listen() override;
  bool isOpen() const override { return accept_queue() != nullptr; }
  // Returns "HOST:PORT". While the socket is listening, this has the port that the system chose.
  std::string address() const;

  void interrupt() override;
  void interruptChildren() override;
  void close() override;

 protected:
  std::shared_ptr<apache::thrift::transport::TTransport> acceptImpl() override;

 private:
  std::shared_ptr<detail::AcceptQueue> accept_queue() const;

  const Transport transport_;
  const std::string address_;
  const ListenOptions options_;
  const ForkGeneration generation_;
  std::atomic<bool> is_interrupted_{false};

  mutable std::mutex mutex_;  // guards the members below
  std::shared_ptr<detail::AcceptQueue> accept_queue_;
  std::shared_ptr<std::atomic<bool>> are_children_interrupted_;
  std::vector<std::weak_ptr<detail::Pipe>> children_;  // the pipes of the accepted sockets
};

}  // namespace cqpoll::thrift
