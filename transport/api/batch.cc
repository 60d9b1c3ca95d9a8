#include "cqpoll/batch.h"

#include <algorithm>
#include <string>

#include "cqpoll/error.h"

namespace cqpoll {
namespace {

std::uint64_t saturated_sum(std::uint64_t one, std::uint64_t other) { return one + std::min(other, ~one); }

std::uint64_t start_of(const Pages& pages, std::size_t place) {
  std::uint64_t distance = 0;
  if (__builtin_mul_overflow(pages.stride, pages.indices[place], &distance)) return UINT64_MAX;
  return saturated_sum(pages.offset, distance);
}

}  // namespace

void PieceList::add(const Piece& piece) {
  if (piece.length == 0) return;
  Piece* last = pieces_.empty() ? nullptr : &pieces_.back();
  if (last != nullptr && piece.local_offset == last->local_offset + last->length &&
      piece.remote_offset == last->remote_offset + last->length) {
    last->length += piece.length;
  } else {
    pieces_.push_back(piece);
  }
  local_end_ = std::max(local_end_, saturated_sum(piece.local_offset, piece.length));
  remote_end_ = std::max(remote_end_, saturated_sum(piece.remote_offset, piece.length));
  bytes_ = saturated_sum(bytes_, piece.length);
}

void PieceList::add_pages(const Pages& local, const Pages& remote, std::uint64_t length) {
  const std::size_t count = local.indices.size();
  if (remote.indices.size() != count) {
    throw Error(Errc::invalid_option, "a batch pairs " + std::to_string(count) + " local pages with " +
                                          std::to_string(remote.indices.size()) + " remote ones; give as many of each");
  }
  if (pieces_.capacity() - pieces_.size() < count)
    pieces_.reserve(std::max(pieces_.size() + count, 2 * pieces_.size()));
  for (std::size_t place = 0; place < count; ++place) add({start_of(local, place), start_of(remote, place), length});
}

}  // namespace cqpoll
