#include "transport/backends/rdma/urma/urma_segments.h"

#include <unistd.h>

#include <algorithm>

#include "runtime/random.h"

namespace cqpoll::detail {
namespace {

unsigned rights_for(Access access) { return URMA_ACCESS_READ | (access != Access::read ? URMA_ACCESS_WRITE : 0U); }

class LocalSegment final : public nic::MemoryRegion {
 public:
  LocalSegment(const UrmaContext& context, urma_seg_cfg_t attributes)
      : segment_(context.errors().made_by(
            "urma_register_seg", [&] { return urma_register_seg(context.get(), &attributes); }, attributes.len)),
        key_(attributes.flag.bs.access == URMA_ACCESS_LOCAL_ONLY
                 ? reinterpret_cast<std::uintptr_t>(segment_.get())
                 : MemoryKey{segment_->seg.token_id} << 32 | attributes.token_value.token) {}

  MemoryKey key() const noexcept override { return key_; }

 private:
  const UrmaHandle<urma_target_seg_t, urma_unregister_seg> segment_;
  const MemoryKey key_;
};

// Rounds the range out to whole pages, which every device accepts. That is safe, because no peer can reach this
// segment.
std::unique_ptr<nic::MemoryRegion> register_for_self(const UrmaContext& context, std::span<std::byte> bytes) {
  const auto mask = static_cast<std::uintptr_t>(::getpagesize()) - 1;
  const auto start = reinterpret_cast<std::uintptr_t>(bytes.data());
  urma_seg_cfg_t attributes{.va = start & ~mask, .len = ((start + bytes.size() + mask) & ~mask) - (start & ~mask)};
  attributes.flag.bs.access = URMA_ACCESS_LOCAL_ONLY;
  return std::make_unique<LocalSegment>(context, attributes);
}

// Returns null if the segment would let a peer do more than was asked. In URMA the right to write includes the right to
// read, and udma grants access to whole pages.
std::unique_ptr<nic::MemoryRegion> register_for_peers(const UrmaContext& context, std::span<std::byte> bytes,
                                                      Access access) {
  const auto start_and_size = reinterpret_cast<std::uintptr_t>(bytes.data()) | bytes.size();
  if (access == Access::write || start_and_size % static_cast<std::size_t>(::getpagesize()) != 0) return nullptr;
  urma_seg_cfg_t attributes{.va = reinterpret_cast<std::uintptr_t>(bytes.data()),
                            .len = bytes.size(),
                            .token_value = {static_cast<std::uint32_t>(random_bits())}};
  attributes.flag.bs.token_policy = URMA_TOKEN_PLAIN_TEXT;
  attributes.flag.bs.access = rights_for(access) & 0x3f;
  return std::make_unique<LocalSegment>(context, attributes);
}

}  // namespace

std::unique_ptr<nic::MemoryRegion> register_segment(const UrmaContext& context, std::span<std::byte> bytes,
                                                    std::optional<Access> remote) {
  if (remote && context.is_bonding()) return nullptr;  // no peer imports segments there
  return remote ? register_for_peers(context, bytes, *remote) : register_for_self(context, bytes);
}

urma_target_seg_t* ImportedSegments::find(const UrmaContext& context, const urma_jetty_id_t& peer,
                                          const RemoteRegion& region) {
  if (const auto known = std::ranges::find(recent_, region, &Imported::region); known != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, known);
    return known->segment.get();
  }

  urma_seg_t remote{.ubva = {peer.eid, peer.uasid, region.address},
                    .len = region.length,
                    .token_id = static_cast<std::uint32_t>(region.key >> 32)};
  remote.attr.bs.token_policy = URMA_TOKEN_PLAIN_TEXT;
  remote.attr.bs.access = rights_for(region.access) & 0x3f;
  urma_import_seg_flag_t flags{};
  flags.bs.access = remote.attr.bs.access;
  urma_token_t token{static_cast<std::uint32_t>(region.key)};
  recent_.push_front({region, decltype(Imported::segment)(context.errors().made_by("urma_import_seg", [&] {
                        return urma_import_seg(context.get(), &remote, &token, 0, flags);
                      }))});
  if (recent_.size() > 2 * RmaChain::kMaxOutstanding) recent_.pop_back();
  return recent_.front().segment.get();
}

}  // namespace cqpoll::detail
