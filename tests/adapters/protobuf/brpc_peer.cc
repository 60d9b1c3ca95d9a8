#include "tests/adapters/protobuf/brpc_peer.h"

#include <arpa/inet.h>
#include <google/protobuf/unknown_field_set.h>
#include <unistd.h>

#include <cstring>
#include <stdexcept>

namespace cqpoll::test::brpc {
namespace {

constexpr std::uint32_t kSpare = 3;
constexpr std::size_t kLongestSend = 8192;

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("the brpc peer found that ") + what);
}

std::uint32_t number_at(const std::string& bytes, std::size_t offset, std::size_t size) {
  std::uint32_t value = 0;
  for (const char byte : bytes.substr(offset, size)) value = value << 8 | static_cast<std::uint8_t>(byte);
  return value;
}

}  // namespace

std::string big_endian(std::uint64_t value, std::size_t bytes) {
  std::string text;
  while (bytes-- != 0) text += static_cast<char>(value >> (8 * bytes));
  return text;
}

Fields Fields::parse(const std::string& bytes) {
  google::protobuf::UnknownFieldSet set;
  require(set.ParseFromString(bytes), "a protobuf is malformed");
  Fields fields;
  for (int index = 0; index < set.field_count(); ++index) {
    const google::protobuf::UnknownField& field = set.field(index);
    if (field.type() == google::protobuf::UnknownField::TYPE_VARINT) {
      fields.numbers[field.number()] = field.varint();
    } else {
      fields.strings.emplace(field.number(), field.length_delimited());
    }
  }
  return fields;
}

std::string Fields::serialise() const {
  google::protobuf::UnknownFieldSet set;
  for (const auto& [field, value] : strings) set.AddLengthDelimited(field, value);
  for (const auto& [field, value] : numbers) set.AddVarint(field, value);
  std::string bytes;
  require(set.SerializeToString(&bytes), "a protobuf cannot be written");
  return bytes;
}

Frame Frame::request(std::uint64_t id, const std::string& service, const std::string& method,
                     const std::string& payload) {
  return {{{{4, id}}, {{1, Fields{.strings = {{1, service}, {2, method}}}.serialise()}}}, payload};
}

Frame Frame::response(std::uint64_t id, int error_code, const std::string& payload) {
  return {{{{4, id}}, {{2, Fields{{{1, error_code}}, {{2, "brpc's text"}}}.serialise()}}}, payload};
}

std::string Frame::serialise() const {
  Fields all = meta;
  if (!attachment.empty()) all.numbers[5] = attachment.size();
  const std::string bytes = all.serialise();
  return "PRPC" + big_endian(bytes.size() + payload.size() + attachment.size(), 4) + big_endian(bytes.size(), 4) +
         bytes + payload + attachment;
}

std::string Hello::serialise() const {
  const std::string address(reinterpret_cast<const char*>(gid.raw), sizeof(gid.raw));
  if (version == 3) {
    const std::string ece = Fields{{{1, 0x15b3}, {2, 1}, {3, 0}}}.serialise();
    const std::string body = Fields{
        {{1, block_size}, {2, send_depth}, {3, receive_depth}, {4, lid}, {6, qp_number}},
        {{5, address}, {7, ece}}}.serialise();
    return "RDM3" + big_endian(body.size(), 4) + body;
  }
  return "RDMA" + big_endian(40, 2) + big_endian(declines ? 0 : 2, 2) + big_endian(declines ? 0 : 1, 2) +
         big_endian(block_size, 4) + big_endian(send_depth, 2) + big_endian(receive_depth, 2) + big_endian(lid, 2) +
         address + big_endian(qp_number, 4);
}

Peer::~Peer() { ::close(socket_); }

void Peer::write_socket(const std::string& bytes) const { ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL); }

std::string Peer::read_socket(std::size_t size) const {
  std::string bytes(size, '\0');
  if (size == 0) return bytes;
  require(readable(socket_, 6 * kDeadline), "the socket stays silent");
  bytes.resize(static_cast<std::size_t>(std::max<ssize_t>(::recv(socket_, bytes.data(), size, MSG_WAITALL), 0)));
  return bytes;
}

Hello Peer::offer(Hello hello) {
  device_.emplace();
  events_ = device_->make_channel();
  sends_ = device_->make_cq(4);
  receives_ = device_->make_cq(static_cast<int>(hello.receive_depth), events_.get());
  ibv_qp_init_attr shape{.send_cq = sends_.get(),
                         .recv_cq = receives_.get(),
                         .cap = {2, hello.receive_depth, 1, 1, 0},
                         .qp_type = IBV_QPT_RC};
  qp_.reset(ibv_create_qp(device_->pd(), &shape));
  ibv_qp_attr init{.qp_state = IBV_QPS_INIT, .port_num = kPort};
  require(
      qp_ && ibv_modify_qp(qp_.get(), &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0,
      "no QP can be made");
  hello.gid = device_->gid();
  hello.qp_number = qp_->qp_num;
  own_ = hello;
  buffer_ = &device_->add_buffer(std::size_t{hello.receive_depth} * hello.block_size + kLongestSend);
  for (std::uint32_t slot = 0; slot < hello.receive_depth; ++slot) post_receive(slot);
  require(ibv_req_notify_cq(receives_.get(), 1) == 0, "the CQ cannot be armed");
  return hello;
}

Hello Peer::read_hello() const {
  const std::string start = read_socket(8);
  Hello hello;
  std::string address;
  if (start.starts_with("RDM3")) {
    const Fields fields = Fields::parse(read_socket(number_at(start, 4, 4)));
    const auto number = [&](int field) { return static_cast<std::uint32_t>(fields.numbers.at(field)); };
    hello = {3, number(6) == 0, number(1), number(2), number(3), static_cast<std::uint16_t>(number(4)), {}, number(6)};
    address = fields.string(5);
  } else {
    const std::string bytes = start + read_socket(32);
    require(bytes.starts_with("RDMA") && bytes.size() == 40 && number_at(bytes, 4, 2) == 40, "there is no hello");
    hello = {2,
             number_at(bytes, 6, 4) != 0x0002'0001,
             number_at(bytes, 10, 4),
             number_at(bytes, 14, 2),
             number_at(bytes, 16, 2),
             static_cast<std::uint16_t>(number_at(bytes, 18, 2)),
             {},
             number_at(bytes, 36, 4)};
    address = bytes.substr(20, 16);
  }
  require(address.size() == sizeof(hello.gid), "a GID has the wrong length");
  std::memcpy(hello.gid.raw, address.data(), address.size());
  return hello;
}

void Peer::use_rdma(const Hello& other) {
  require(!other.declines && other.block_size >= 1024 && std::min(other.send_depth, other.receive_depth) >= 16,
          "the hello is invalid");
  ibv_qp_attr ready{.qp_state = IBV_QPS_RTR,
                    .path_mtu = IBV_MTU_1024,
                    .dest_qp_num = other.qp_number,
                    .ah_attr = {.grh = {.dgid = other.gid, .sgid_index = kGidIndex, .hop_limit = 16},
                                .dlid = other.lid,
                                .is_global = 1,
                                .port_num = kPort}};
  ibv_qp_attr sending{.qp_state = IBV_QPS_RTS, .timeout = 18, .retry_cnt = 6, .rnr_retry = 0};
  require(ibv_modify_qp(qp_.get(), &ready,
                        IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER | IBV_QP_AV | IBV_QP_MAX_DEST_RD_ATOMIC |
                            IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) == 0 &&
              ibv_modify_qp(qp_.get(), &sending,
                            IBV_QP_STATE | IBV_QP_RNR_RETRY | IBV_QP_RETRY_CNT | IBV_QP_TIMEOUT | IBV_QP_SQ_PSN |
                                IBV_QP_MAX_QP_RD_ATOMIC) == 0,
          "the QP cannot be connected");
  other_ = other;
  window_ = std::min(own_.send_depth, other.receive_depth) - kSpare;
}

void Peer::post_receive(std::uint64_t slot) {
  require(try_receive(qp_.get(), {{slot, {buffer_->sge(slot * own_.block_size, own_.block_size)}}}).error == 0,
          "a receive is refused");
}

bool Peer::try_send(const std::string& bytes, std::uint32_t credits) {
  const std::size_t offset = buffer_->size() - kLongestSend;
  buffer_->store({bytes.begin(), bytes.end()}, offset);
  ibv_sge sge = buffer_->sge(offset, bytes.size());
  ibv_send_wr request{.sg_list = &sge,
                      .num_sge = bytes.empty() ? 0 : 1,
                      .opcode = IBV_WR_SEND_WITH_IMM,
                      .send_flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED};
  request.imm_data = htonl(credits);
  ibv_send_wr* bad_request = nullptr;
  return ibv_post_send(qp_.get(), &request, &bad_request) == 0 &&
         next_completion(sends_.get()).status == IBV_WC_SUCCESS;
}

// Credits go back as late as brpc allows itself.
void Peer::await_packets() {
  require(cq_event(events_.get(), 6 * kDeadline) != nullptr, "no solicited packet comes");
  require(ibv_req_notify_cq(receives_.get(), 1) == 0, "the CQ cannot be armed");
  while (const std::optional<ibv_wc> packet = try_completion(receives_.get())) {
    require(packet->status == IBV_WC_SUCCESS && (packet->wc_flags & IBV_WC_WITH_IMM) != 0, "a packet is bad");
    const Bytes bytes = buffer_->bytes(packet->wr_id * own_.block_size, packet->byte_len);
    input_.append(bytes.begin(), bytes.end());
    post_receive(packet->wr_id);
    window_ += ntohl(packet->imm_data);
    require(window_ <= std::min(own_.send_depth, other_->receive_depth) - kSpare, "too many credits have come back");
    if (!bytes.empty() && owed_++ > (std::min(other_->send_depth, own_.receive_depth) - kSpare) / 2) {
      require(try_send("", std::exchange(owed_, 0)), "a credit has met no receive");
    }
  }
}

void Peer::write(const std::string& bytes) {
  if (!other_) return write_socket(bytes);
  const std::size_t most = std::min<std::size_t>(other_->block_size, kLongestSend);
  for (std::size_t offset = 0; offset < bytes.size(); offset += most, --window_) {
    while (window_ == 0) await_packets();
    require(try_send(bytes.substr(offset, most), std::exchange(owed_, 0)), "a packet has met no receive");
  }
}

std::string Peer::read(std::size_t size) {
  if (!other_) return read_socket(size);
  while (input_.size() < size) await_packets();
  std::string bytes = input_.substr(0, size);
  input_.erase(0, size);
  return bytes;
}

Frame Peer::read_frame() {
  const std::string header = read(12);
  require(header.size() == 12 && header.starts_with("PRPC"), "there is no frame");
  const std::string body = read(number_at(header, 4, 4));
  const std::size_t meta_size = number_at(header, 8, 4);
  const Fields meta = Fields::parse(body.substr(0, meta_size));
  const std::size_t end_of_payload = body.size() - meta.number(5);
  return {meta, body.substr(meta_size, end_of_payload - meta_size), body.substr(end_of_payload)};
}

}  // namespace cqpoll::test::brpc
