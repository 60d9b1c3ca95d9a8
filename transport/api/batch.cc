#include "cqpoll/batch.h"

#include <algorithm>
#include <string>

#include "cqpoll/error.h"

namespace cqpoll {
namespace {

std::uint64_t saturated_sum(std::uint64_t one, std::uint64_t other) { return one + std::min(other, ~one); }

std::uint64_t saturated_product(std::uint64_t one, std::uint64_t other) {
  std::uint64_t product = 0;
  return __builtin_mul_overflow(one, other, &product) ? UINT64_MAX : product;
}

std::uint64_t end_of(const Pages& pages, std::uint64_t length) {
  return saturated_sum(saturated_sum(pages.offset, length),
                       saturated_product(pages.stride, std::ranges::max(pages.indices)));
}

// An offset may have wrapped around here. The list's ends then have the largest value, and the batch is refused.
[[gnu::always_inline]] inline void append_merging(std::vector<PieceList::Piece>& pieces, PieceList::Piece piece) {
  if (!pieces.empty()) {
    PieceList::Piece& last = pieces.back();
    if (piece.remote_offset == last.remote_offset + last.length &&
        piece.local_offset == last.local_offset + last.length) {
      last.length += piece.length;
      return;
    }
  }
  pieces.push_back(piece);
}

}  // namespace

void PieceList::add(const Piece& piece) {
  if (piece.length == 0) return;
  append_merging(pieces_, piece);
  sums_.local_end = std::max(sums_.local_end, saturated_sum(piece.local_offset, piece.length));
  sums_.remote_end = std::max(sums_.remote_end, saturated_sum(piece.remote_offset, piece.length));
  sums_.bytes = saturated_sum(sums_.bytes, piece.length);
}

void PieceList::add_pages(Pages local, Pages remote, std::uint64_t length) {
  const std::size_t count = local.indices.size();
  if (remote.indices.size() != count) {
    throw Error(Errc::invalid_option, "a batch pairs " + std::to_string(count) + " local pages with " +
                                          std::to_string(remote.indices.size()) + " remote ones; give as many of each");
  }
  if (count == 0 || length == 0) return;
  if (pieces_.capacity() - pieces_.size() < count)
    pieces_.reserve(std::max(pieces_.size() + count, 2 * pieces_.size()));
  for (std::size_t place = 0; place < count; ++place) {
    append_merging(pieces_, {local.offset + local.indices[place] * local.stride,
                             remote.offset + remote.indices[place] * remote.stride, length});
  }
  sums_.local_end = std::max(sums_.local_end, end_of(local, length));
  sums_.remote_end = std::max(sums_.remote_end, end_of(remote, length));
  sums_.bytes = saturated_sum(sums_.bytes, saturated_product(count, length));
}

}  // namespace cqpoll
