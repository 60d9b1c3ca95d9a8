#pragma once

// Apache Thrift on cqpoll. Calls block, so they are not for a poller's callbacks, nor for a thread that has to drive
// the poller. They throw TTransportException.
#include <thrift/transport/TServerTransport.h>
#include <thrift/transport/TVirtualTransport.h>

#include <atomic>
#include <mutex>

#include "cqpoll/transport.h"

namespace cqpoll::detail {
class Backlog;
class Pipe;
}  // namespace cqpoll::detail

namespace cqpoll::thrift {

// Stands wherever TSocket does. It gathers writes until flush(), so it needs no buffered transport around it.
// One thread may read while another writes; nothing else may overlap.
class Socket : public apache::thrift::transport::TVirtualTransport<Socket> {
 public:
  Socket(const Transport& transport, std::string address, ConnectOptions options = {});
  ~Socket() override;

  // After a failure, close() and open() make a new connection.
  void open() override;
  bool isOpen() const override { return pipe_ != nullptr; }
  // Waits up to a second for what was written to arrive.
  void close() override;

  bool peek() override;
  std::uint32_t read(std::uint8_t* bytes, std::uint32_t most);
  void write(const std::uint8_t* bytes, std::uint32_t size);
  void flush() override;

  // In milliseconds; 0 is none. A peer that is dead or frozen is found out without them.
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
  std::shared_ptr<const std::atomic<bool>> is_interrupted_;  // null on a client
  std::chrono::milliseconds read_timeout_{0};
  std::chrono::milliseconds write_timeout_{0};
  Message unsent_;
};

// Stands wherever TServerSocket does, under the simple, threaded and thread-pool servers. Safe on any thread.
class ServerSocket : public apache::thrift::transport::TServerTransport {
 public:
  ServerSocket(const Transport& transport, std::string address, ListenOptions options = {});
  ~ServerSocket() override;

  // Does nothing if it listens already, so it may be called early to learn the address.
  void listen() override;
  bool isOpen() const override { return backlog() != nullptr; }
  // "HOST:PORT", with the port that the system chose once it listens.
  std::string address() const;

  void interrupt() override;
  void interruptChildren() override;
  void close() override;

 protected:
  std::shared_ptr<apache::thrift::transport::TTransport> acceptImpl() override;

 private:
  std::shared_ptr<detail::Backlog> backlog() const;

  const Transport transport_;
  const std::string address_;
  const ListenOptions options_;
  std::atomic<bool> is_interrupted_{false};

  mutable std::mutex mutex_;
  std::shared_ptr<detail::Backlog> backlog_;
  std::shared_ptr<std::atomic<bool>> are_children_interrupted_;
  std::vector<std::weak_ptr<detail::Pipe>> children_;
};

}  // namespace cqpoll::thrift
