#include "transport/connection/served_operations.h"

#include <array>

namespace cqpoll::detail {

Violation serve_operation(const ExposureTable& exposures, Message request, Message& reply) {
  using Kind = OperationHeader::Kind;
  constexpr Violation kWrongLength = "an operation has the wrong length";
  const OperationHeader header = header_of(request);
  request.drop_front(sizeof(header));
  const bool is_of_batch = header.kind == Kind::read_pieces || header.kind == Kind::write_pieces;
  const bool is_read = header.kind == Kind::read || header.kind == Kind::read_pieces;
  if (!is_of_batch && !is_read && header.kind != Kind::write) return "an operation is of an unknown kind";
  if (header.length > OperationHeader::kMaxBytes || (is_of_batch && header.offset > OperationHeader::kMaxPieces))
    return kWrongLength;

  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): it is large
  std::array<RemotePiece, OperationHeader::kMaxPieces> space;
  const std::span pieces(space.data(), is_of_batch ? header.offset : 1);
  space[0] = {header.offset, header.length};
  const std::size_t list_size = is_of_batch ? pieces.size_bytes() : 0;
  if (request.size() != list_size + (is_read ? 0 : header.length)) return kWrongLength;
  request.drop_front(request.copy_to(std::as_writable_bytes(pieces).first(list_size)));
  std::uint64_t left = header.length;
  for (const RemotePiece& piece : pieces) {
    if (piece.length > left) return kWrongLength;
    left -= piece.length;
  }
  if (left != 0) return kWrongLength;

  reply = message_of({is_of_batch ? Kind::pieces_done : Kind::done});
  const std::shared_ptr<ExposureCore> exposure = exposures.find(header.token);
  const bool is_served =
      exposure && (is_read ? exposure->read(pieces, reply) : exposure->write(pieces, std::move(request)));
  if (!is_served) reply = message_of({is_of_batch ? Kind::pieces_denied : Kind::denied});
  return nullptr;
}

}  // namespace cqpoll::detail
