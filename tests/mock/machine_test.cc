// Described machines, as verbs shows them.
#include <arpa/inet.h>

#include <regex>
#include <sstream>

#include "tests/mock/instrumented.h"

namespace cqpoll::test {
namespace {

const std::string kMachine = R"(# Three devices
[device locked]
openable = no

[device roce0]
max_cqe = 256
max_srq = 0
[port 1]
state = down
[port 2]
mtu = 1024
gid 0 = fe80::1 v1
gid 3 = 10.0.0.7  ; after a gap

[device ib0]
[port 1]
link_layer = infiniband
lid = 9
)";

void describe_port(ibv_context* context, std::uint8_t number, std::ostream& out) {
  ibv_port_attr port{};
  ASSERT_EQ(ibv_query_port(context, number, &port), 0);
  out << "; " << ibv_port_state_str(port.state) << " mtu " << (128 << port.active_mtu);
  if (port.link_layer == IBV_LINK_LAYER_INFINIBAND) out << " lid " << port.lid;
  for (std::uint32_t index = 0; index < static_cast<std::uint32_t>(port.gid_tbl_len); ++index) {
    ibv_gid_entry entry{};
    if (port.state != IBV_PORT_ACTIVE || ibv_query_gid_ex(context, number, index, &entry, 0) != 0) continue;
    std::array<char, INET6_ADDRSTRLEN> text{};
    out << " " << index << "=" << ::inet_ntop(AF_INET6, entry.gid.raw, text.data(), text.size()) << "/"
        << entry.gid_type;
  }
}

std::string seen_on(const std::string& machine) {
  const mock::TestFabric fabric({.machine = machine});
  const std::unique_ptr<ibv_device*, decltype(&ibv_free_device_list)> list(ibv_get_device_list(nullptr),
                                                                           ibv_free_device_list);
  std::ostringstream out;
  for (ibv_device** device = list.get(); *device != nullptr; ++device) {
    out << ibv_get_device_name(*device);
    const Context context(ibv_open_device(*device));
    if (ibv_device_attr limits{}; context && ibv_query_device(context.get(), &limits) == 0) {
      out << " cqe " << limits.max_cqe << " srq " << limits.max_srq;
      for (std::uint8_t port = 1; port <= limits.phys_port_cnt; ++port) describe_port(context.get(), port, out);
    }
    out << "\n";
  }
  return out.str();
}

TEST(Machine, ShowsWhatWasDescribed) {
  EXPECT_EQ(seen_on(kMachine),
            "locked\n"
            "roce0 cqe 256 srq 0; down mtu 4096; active mtu 1024 0=fe80::1/1 3=::ffff:10.0.0.7/2\n"
            "ib0 cqe 4194303 srq 65536; active mtu 4096 lid 9 0=fe80::263:71ff:fe00:201/0\n");
}

TEST(Machine, ReadsTheSameHoweverItWasSaved) {
  const auto replaced = [](const char* from, const char* to) {
    return std::regex_replace(kMachine, std::regex(from), to);
  };
  for (const std::string& saved : {"\xef\xbb\xbf" + kMachine, replaced("\n", "\r\n"), replaced("\n", "\r"),
                                   replaced("\n", " \t\n\n  "), replaced(" = ", "="), replaced(" ", "\xc2\xa0"),
                                   replaced("mtu = 1024", "MTU = \"1024\""), kMachine.substr(0, kMachine.size() - 1)}) {
    EXPECT_EQ(seen_on(saved), seen_on(kMachine)) << saved;
  }
}

TEST(Machine, MistakeIsRefusedWithItsLineAndTheRemedy) {
  for (const auto& [text, words] :
       {std::pair{"# nothing", "[device mock0]"},
        {"max_qp = 1", "line 1: a [device NAME] line must come first"},
        {"[device a b]", "line 1: a device's name"},
        {"[device a]\n[device a]", "line 2: there is a device 'a' already"},
        {"[device a]\n\nmax_qps = 1", "line 3: a device has no key 'max_qps'; its keys are"},
        {"[device a]\nmax_sge = 33", "from 1 to 32"},
        {"[device a]\nmax_qp = 1\nmax_qp = 2", "line 3: 'max_qp' is set twice"},
        {"[device a]\n[port 2]", "this should be [port 1]"},
        {"[device a]\n[port 1]\nmtu = 1500", "256, 512, 1024, 2048 or 4096"},
        {"[device a]\n[port 1]\ngid 0 = 10.0.0", "not an IPv4 or IPv6 address"},
        {"[device a]\n[port 1]\nspeed = 1", "line 3: a port has no key 'speed'"},
        {"[device a]\nopenable = perhaps", "'perhaps' is neither"},
        {"[device a]\npath = ctp", "needs api = urma"},
        {"[device a]\napi = urma\n[port 1]\n[port 2]", "give it one port"},
        {"[device a]\n\x1b[2J", "'\\x1b[2J' is not"}}) {
    EXPECT_TRUE(mentions(refusal_of([machine = text] { mock::TestFabric({.machine = machine}); }), {words}));
  }
}

struct SmallMachine : Instrumented {
  SmallMachine() : Instrumented({.machine = "[device small]\nmax_qp = 2\nmax_cqe = 1024\nmax_message = 32"}) {}
};

TEST_F(SmallMachine, EnforcesItsLimits) {
  EXPECT_EQ(ibv_create_cq(device.context(), 1025, nullptr, nullptr, 0), nullptr);
  Pair pair(device);
  EXPECT_TRUE(mentions(refusal_of([&] { const Endpoint third(device); }), {"ibv_create_qp"}));
  EXPECT_EQ(pair.a.run(write()), IBV_WC_LOC_LEN_ERR);
}

}  // namespace
}  // namespace cqpoll::test
