#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>

#include "mock_verbs/engine/arena_mapping.h"
#include "mock_verbs/engine/sg_list.h"
#include "mock_verbs/engine/spin_lock.h"

// A completion queue consists of one sub-CQ for each process that writes to the queue. A writer that dies or stops
// half-way therefore leaves no hole in front of other writers' entries. Each entry takes a ticket from a counter that
// all the sub-CQs share, and the tickets put the entries into one order.
namespace cqpoll::mock {

struct Cqe {
  enum Flag : std::uint8_t {
    with_immediate = 1,
    staged = 2,
    solicited = 4,
    marker = 8,        // The entry belongs to no work request.
    datagram = 16,     // The payload is a DatagramSource.
    invalidates = 32,  // `immediate` holds the invalidated key.
  };

  std::uint32_t qpn = 0;
  std::uint32_t length = 0;
  std::uint32_t immediate = 0;
  std::uint32_t slot = 0;  // For a receive, the index of its slot in the receive queue.
  // For a receive, the tag tells this use of the slot from other uses. For a send, it is the number of requests that
  // have finished so far, whose slots the completion frees.
  std::uint32_t tag = 0;
  std::uint8_t status = IBV_WC_SUCCESS;
  std::uint8_t opcode = 0;
  std::uint8_t flags = 0;

  bool is_receive() const { return (opcode & IBV_WC_RECV) != 0; }
};

// One element of a sub-CQ's ring. A small SEND is staged: its bytes travel with the completion, and reach the receive
// buffer when the completion is polled. A receive buffer is undefined until then, so staging is as legal here as on
// NICs that scatter from the completion entry.
struct alignas(128) Cell {
  static constexpr std::size_t kPayloadBytes = 96;

  std::atomic<std::uint32_t> sequence;  // The writer stores this field last, which publishes the cell.
  std::uint32_t ticket;
  Cqe entry;
  // This holds the wr_id of a send, a staged message, or the position of a staged message in the spill ring.
  std::array<std::byte, kPayloadBytes> payload;
};
static_assert(sizeof(Cell) == 128);

// The state that all the sub-CQs of one completion queue share.
struct CqRecord {
  enum class Arming : std::uint32_t { idle, solicited, any, fired };
  // A writer that dies while holding a ticket would seem to fill a place for ever. The owner makes up for such tickets
  // by adding at most this many places.
  static constexpr std::uint32_t kMaxAllowance = 16;

  alignas(kCacheLine) std::atomic<std::uint32_t> next_ticket;
  alignas(kCacheLine) std::atomic<std::uint32_t> ticket_limit;  // The first ticket for which there is no room.
  alignas(kCacheLine) std::atomic<Arming> arming;
  std::atomic<bool> overrun;

  // Fires the event if the queue is armed for this completion, and returns whether an event is due. The event stays due
  // until the owner delivers it, so every writer notifies the owner until then.
  bool fire(bool solicited) {
    Arming seen = arming.load();
    while (seen == Arming::any || (seen == Arming::solicited && solicited)) {
      if (arming.compare_exchange_weak(seen, Arming::fired)) return true;
    }
    return seen == Arming::fired;
  }
};

struct alignas(8) CellRing {
  std::uint32_t start;  // The ring's offset, counted in cells, so that the whole structure fits in one atomic word.
  std::uint32_t count;

  Offset offset() const { return Offset{start} * sizeof(Cell); }
  std::uint32_t after(std::uint32_t cell) const { return cell + 1 < count ? cell + 1 : 0; }
};
static_assert(kArenaBytes / sizeof(Cell) - 1 <= ~std::uint32_t{0});

struct SubCqShape {
  Offset queue = 0;
  Offset spill = 0;  // The spill ring holds the bytes of staged messages that are too long for a cell.
  std::uint32_t spill_bytes = 0;
};

struct SubCqRecord {
  SubCqShape shape;
  // A resize stores a larger ring here before the queue admits more entries. The writer moves to that ring when it
  // reads the new ticket limit.
  std::atomic<CellRing> newest_ring;
  // Only the writing process uses the members of this group after the sub-CQ is created. `lock` guards them.
  alignas(kCacheLine) SpinLock lock;
  CellRing ring;
  std::uint32_t next_cell;
  std::uint32_t written;
  std::uint32_t known_ticket_limit;
  std::uint64_t spill_written;
  std::uint64_t known_spill_read;
  // Only the reader writes this member.
  alignas(kCacheLine) std::atomic<std::uint64_t> spill_read;
};

// One process's view of a sub-CQ. The view owns no memory.
class SubCq {
 public:
  SubCq() = default;
  SubCq(ArenaMapping& arena, Offset sub_cq)
      : arena_(&arena),
        record_(arena.at<SubCqRecord>(sub_cq)),
        shape_(record_->shape),
        queue_(arena.at<CqRecord>(shape_.queue)),
        spill_(arena.at<std::byte>(shape_.spill)) {}

 protected:
  // A message takes whole cache lines of the spill ring, so that the reader and the writer never share a line.
  static std::uint64_t spill_size(std::size_t bytes) { return (bytes + kCacheLine - 1) & ~(kCacheLine - 1); }
  std::byte* spill_at(std::uint64_t position) const { return spill_ + (position & (shape_.spill_bytes - 1)); }

  ArenaMapping* arena_ = nullptr;
  SubCqRecord* record_ = nullptr;
  SubCqShape shape_;
  CqRecord* queue_ = nullptr;
  std::byte* spill_ = nullptr;
};

// Writes entries to a sub-CQ. Any thread of the sub-CQ's writing process may call it.
class SubCqWriter : SubCq {
 public:
  enum class Result : std::uint8_t { written, notify_owner, payload_does_not_fit };

  using SubCq::SubCq;

  Result write(const Cqe& entry, const SgList& payload) {
    const std::lock_guard lock(record_->lock);
    std::uint64_t position = 0;
    const bool spills = payload.size() > Cell::kPayloadBytes;
    if (spills && !spill(payload, position)) return Result::payload_does_not_fit;
    const std::uint32_t ticket = queue_->next_ticket.fetch_add(1);
    if (!has_room_for(ticket)) [[unlikely]] {
      queue_->overrun.store(true);
      return Result::notify_owner;
    }

    Cell* const cells = arena_->at<Cell>(record_->ring.offset());
    Cell& cell = cells[record_->next_cell];
    if (spills) {
      std::memcpy(cell.payload.data(), &position, sizeof(position));
    } else {
      payload.copy_to(cell.payload.data());
    }
    cell.ticket = ticket;
    cell.entry = entry;
    // This store and the arming are both sequentially consistent. So either the reader's poll after arming finds the
    // entry, or fire() finds the queue armed.
    cell.sequence.store(++record_->written);
    record_->next_cell = record_->ring.after(record_->next_cell);
    __builtin_prefetch(&cells[record_->next_cell].payload.back(), 1);
    const bool urgent = (entry.flags & Cqe::solicited) != 0 || entry.status != IBV_WC_SUCCESS;
    return queue_->fire(urgent) ? Result::notify_owner : Result::written;
  }

 private:
  static constexpr std::uint32_t kLargestSpilled = 128 * 1024;

  bool has_room_for(std::uint32_t ticket) {
    // Reload the limit if the cached limit has been reached. Tickets wrap around, so a limit that seems to be further
    // ahead than the ring is long is really behind.
    if (record_->known_ticket_limit - ticket - 1 >= record_->ring.count) {
      record_->known_ticket_limit = queue_->ticket_limit.load();
      if (const CellRing newest = record_->newest_ring.load(); newest.count != record_->ring.count) {
        record_->ring = newest;
        record_->next_cell = 0;
      }
      if (static_cast<std::int32_t>(record_->known_ticket_limit - ticket) <= 0) return false;
    }
    return !queue_->overrun.load();
  }

  bool spill(const SgList& payload, std::uint64_t& position) {
    const std::uint64_t size = spill_size(payload.size());
    if (size > std::min(shape_.spill_bytes / 8, kLargestSpilled)) return false;
    position = record_->spill_written;
    const std::uint64_t before_wrap = shape_.spill_bytes - (position & (shape_.spill_bytes - 1));
    if (size > before_wrap) position += before_wrap;
    const auto fits = [&] { return position + size - record_->known_spill_read <= shape_.spill_bytes; };
    if (!fits()) record_->known_spill_read = record_->spill_read.load();
    if (!fits()) return false;
    payload.copy_to(spill_at(position));
    record_->spill_written = position + size;
    return true;
  }
};

// Reads entries from a sub-CQ. Only the completion queue calls it, with the queue's lock held.
class SubCqReader : SubCq {
 public:
  using SubCq::SubCq;

  // Switches to `ring` if the sub-CQ's next entry is the first cell there, or if the reader has no ring yet. Returns
  // whether the reader switched.
  bool move_to(CellRing ring) {
    Cell* const cells = arena_->at<Cell>(ring.offset());
    if (cells_ != nullptr && cells->sequence.load() != read_ + 1) return false;
    ring_ = ring;
    cells_ = cells;
    next_cell_ = 0;
    return true;
  }
  std::uint32_t cell_count() const { return ring_.count; }

  // Returns null if the sub-CQ is empty.
  const Cell* front() const {
    const Cell& cell = cells_[next_cell_];
    return cell.sequence.load() == read_ + 1 ? &cell : nullptr;
  }

  const std::byte* payload_of(const Cell& cell) const {
    return is_spilled(cell) ? spill_at(position_of(cell)) : cell.payload.data();
  }

  void pop() {
    if (const Cell& cell = cells_[next_cell_]; is_spilled(cell)) {
      // Release order: the payload must have been copied out before the writer may reuse its bytes.
      record_->spill_read.store(position_of(cell) + spill_size(cell.entry.length), std::memory_order_release);
    }
    ++read_;
    next_cell_ = ring_.after(next_cell_);
    __builtin_prefetch(&cells_[ring_.after(next_cell_)]);
  }

 private:
  static bool is_spilled(const Cell& cell) {
    return (cell.entry.flags & Cqe::staged) != 0 && cell.entry.length > Cell::kPayloadBytes;
  }
  static std::uint64_t position_of(const Cell& cell) {
    std::uint64_t position = 0;
    std::memcpy(&position, cell.payload.data(), sizeof(position));
    return position;
  }

  CellRing ring_{};
  Cell* cells_ = nullptr;
  std::uint32_t next_cell_ = 0;
  std::uint32_t read_ = 0;
};

}  // namespace cqpoll::mock
