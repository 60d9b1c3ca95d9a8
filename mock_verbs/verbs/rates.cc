// Conversions of link rates.
#include <infiniband/verbs.h>

#include <algorithm>
#include <array>

namespace {

struct Rate {
  ibv_rate rate;
  int mbps;      // The signalling rate.
  int multiple;  // The rate as a multiple of 2.5 Gb/s, or kNone if InfiniBand defines no multiple.
};

constexpr int kNone = -1;
constexpr std::array<Rate, 23> kRates{{
    {IBV_RATE_2_5_GBPS, 2'500, 1},       {IBV_RATE_5_GBPS, 5'000, 2},          {IBV_RATE_10_GBPS, 10'000, 4},
    {IBV_RATE_14_GBPS, 14'062, kNone},   {IBV_RATE_20_GBPS, 20'000, 8},        {IBV_RATE_25_GBPS, 25'781, kNone},
    {IBV_RATE_28_GBPS, 28'125, 11},      {IBV_RATE_30_GBPS, 30'000, 12},       {IBV_RATE_40_GBPS, 40'000, 16},
    {IBV_RATE_50_GBPS, 53'125, 20},      {IBV_RATE_56_GBPS, 56'250, kNone},    {IBV_RATE_60_GBPS, 60'000, 24},
    {IBV_RATE_80_GBPS, 80'000, 32},      {IBV_RATE_100_GBPS, 103'125, kNone},  {IBV_RATE_112_GBPS, 112'500, kNone},
    {IBV_RATE_120_GBPS, 120'000, 48},    {IBV_RATE_168_GBPS, 168'750, kNone},  {IBV_RATE_200_GBPS, 206'250, kNone},
    {IBV_RATE_300_GBPS, 309'375, kNone}, {IBV_RATE_400_GBPS, 425'000, 160},    {IBV_RATE_600_GBPS, 637'500, 240},
    {IBV_RATE_800_GBPS, 850'000, 320},   {IBV_RATE_1200_GBPS, 1'275'000, 480},
}};

template <class Key>
Rate find(Key Rate::*column, Key key) {
  const auto* found = std::ranges::find(kRates, key, column);
  return found != kRates.end() && key > 0 ? *found : Rate{IBV_RATE_MAX, kNone, kNone};
}

}  // namespace

int ibv_rate_to_mult(ibv_rate rate) { return find(&Rate::rate, rate).multiple; }
int ibv_rate_to_mbps(ibv_rate rate) { return find(&Rate::rate, rate).mbps; }
ibv_rate mult_to_ibv_rate(int mult) { return find(&Rate::multiple, mult).rate; }
ibv_rate mbps_to_ibv_rate(int mbps) { return find(&Rate::mbps, mbps).rate; }
