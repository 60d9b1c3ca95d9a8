#include "mock_verbs/fabric/vendor.h"

#include <vector>

#include "mock_verbs/fabric/descriptor.h"
#include "mock_verbs/fabric/text.h"

namespace cqpoll::mock {
namespace {

using LateSend = Quirks::LateSend;

// Firmware and the number of CPUs decide this on a real host, so it is no vendor's figure.
constexpr std::uint32_t kCompVectors = 8;

struct Profile {
  std::string_view vendor;
  DeviceSpec device;
};

// A limit that is left out is at least as high on the device as in the engine, or is known only to firmware.
constexpr std::array kProfiles{
    Profile{"mlx5",
            {.name = {"mlx5_0"},
             .vendor_id = 0x02c9,
             .part_id = 4119,
             .comp_vectors = kCompVectors,
             .limits = {.max_srq_wr = 32767, .max_sge = 30, .max_sge_rd = 30, .max_message = 1U << 30},
             .quirks = {.purges_completions_at_destroy = true,
                        .refuses_empty_regions = true,
                        .resolves_neighbours = true}}},
    Profile{"bnxt_re",
            {.name = {"bnxt_re0"},
             .vendor_id = 0x14e4,
             .part_id = 0x1750,
             .comp_vectors = kCompVectors,
             .limits = {.max_sge = 6, .max_sge_rd = 6, .max_inline = 96, .max_message = 1U << 30},
             .quirks = {.refuses_inline_size_without_errno = true,
                        .hides_flushed_shared_receives = true,
                        .purges_completions_at_destroy = true,
                        .refuses_empty_regions = true,
                        .resolves_neighbours = true}}},
    Profile{"irdma",
            {.name = {"irdma0"},
             .vendor_id = 0x8086,
             .part_id = 0x1592,
             .comp_vectors = kCompVectors,
             .limits = {.max_qp = 4092,
                        .max_cq = 8189,
                        .max_srq = 0,
                        .max_qp_wr = 4063,
                        .max_cqe = 1048575,
                        .max_sge = 6,
                        .max_sge_rd = 6,
                        .max_inline = 101,
                        .max_rd_atomic = 8,
                        .max_message = (1U << 31) - 1},
             .quirks = {.late_send = LateSend::lost_behind_unsignalled_sends,
                        .purges_completions_at_destroy = true,
                        .refuses_empty_regions = true,
                        .resolves_neighbours = true}}},
    Profile{"hns",
            {.name = {"hns_0"},
             .vendor_id = 0x19e5,
             .part_id = 0xa228,
             .comp_vectors = kCompVectors,
             .limits = {.max_qp = 4096, .max_srq_wr = 32768, .max_sge_rd = 1},
             .quirks = {.keeps_inline_bytes_in_sges = true,
                        .purges_completions_at_destroy = true,
                        .refuses_empty_regions = true,
                        .resolves_neighbours = true}}},
    Profile{"erdma",
            {.name = {"erdma_0"},
             .vendor_id = 0x1ded,
             .part_id = 0x107f,
             .comp_vectors = kCompVectors,
             .limits = {.max_srq = 0, .max_qp_wr = 8192, .max_sge = 1, .max_sge_rd = 1, .max_inline = 96},
             .quirks = {.late_send = LateSend::refused, .refuses_empty_regions = true, .resolves_neighbours = true}}},
    Profile{"udma",
            {.name = {"udma2"},
             .api = Api::urma,
             .has_ctp = true,
             .limits = {.max_sge = 13, .max_inline = 208, .max_message = 65536},
             .quirks = {.has_kinds_of_eid = true,
                        .ignores_rnr_retry = true,
                        .reports_ports_as_active = true,
                        .frees_removed_devices = true}}}};

}  // namespace

DeviceSpec device_of_vendor(std::string_view vendor) {
  std::vector<std::string_view> known;
  for (const Profile& profile : kProfiles) {
    if (profile.vendor == lowered(trimmed(vendor))) return profile.device;
    known.push_back(profile.vendor);
  }
  refuse(EINVAL, in_quotes(vendor) + " is not a vendor; choose from " + listed(known));
}

}  // namespace cqpoll::mock
