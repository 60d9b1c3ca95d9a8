// TLS, which gRPC runs above the engine's connections.
#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/x509.h>

#include "tests/grpc/grpc_hosts.h"

namespace cqpoll::test {
namespace {

// A key and a certificate that signs itself.
struct Identity {
  explicit Identity(const char* name) {
    const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> pair(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"),
                                                                   EVP_PKEY_free);
    const std::unique_ptr<X509, decltype(&X509_free)> x509(X509_new(), X509_free);
    const std::unique_ptr<X509_NAME, decltype(&X509_NAME_free)> subject(X509_NAME_new(), X509_NAME_free);
    X509_NAME_add_entry_by_txt(subject.get(), "CN", MBSTRING_ASC, reinterpret_cast<const unsigned char*>(name), -1, -1,
                               0);
    X509_set_subject_name(x509.get(), subject.get());
    X509_set_issuer_name(x509.get(), subject.get());
    X509_gmtime_adj(X509_getm_notBefore(x509.get()), -3600);
    X509_gmtime_adj(X509_getm_notAfter(x509.get()), 3600);
    X509_set_pubkey(x509.get(), pair.get());
    X509_sign(x509.get(), pair.get(), EVP_sha256());
    key = pem_of([&](BIO* out) { PEM_write_bio_PrivateKey(out, pair.get(), nullptr, nullptr, 0, nullptr, nullptr); });
    certificate = pem_of([&](BIO* out) { PEM_write_bio_X509(out, x509.get()); });
  }

  static std::string pem_of(const std::function<void(BIO*)>& write) {
    const std::unique_ptr<BIO, decltype(&BIO_free)> memory(BIO_new(BIO_s_mem()), BIO_free);
    write(memory.get());
    std::string text(BIO_ctrl_pending(memory.get()), '\0');
    BIO_read(memory.get(), text.data(), static_cast<int>(text.size()));
    return text;
  }

  std::string key;
  std::string certificate;
};

struct GrpcTls : GrpcTest {
  ServerSettings tls(bool is_mutual) const {
    grpc::SslServerCredentialsOptions options(is_mutual ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                                                        : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE);
    options.pem_root_certs = of_client.certificate;
    options.pem_key_cert_pairs = {{of_server.key, of_server.certificate}};
    return {.credentials = grpc::SslServerCredentials(options)};
  }

  static grpc::Status call(const GrpcEngine* engine, const TestServer& server, const Identity& trusted,
                           const Identity* own = nullptr) {
    grpc::ChannelArguments arguments = test_arguments();
    arguments.SetSslTargetNameOverride("server.test");
    const auto credentials = grpc::SslCredentials(
        {trusted.certificate, own != nullptr ? own->key : "", own != nullptr ? own->certificate : ""});
    Mirror::Stub stub(channel_to(engine, server.address(), arguments, credentials));
    return echo(stub, random_text(1'000'000, 5));
  }

  const Identity of_server{"server.test"};
  const Identity of_client{"client.test"};
  const Identity of_stranger{"server.test"};
  MirrorService service;
};

TEST_F(GrpcTls, WorksWhetherPollersOrThePoolDecrypt) {
  for (const bool read_on_pollers : {true, false}) {
    const GrpcHost host({.read_on_pollers = read_on_pollers});
    MirrorService own;
    own.on_echo = [&](grpc::ServerContext&, const std::string&) {
      EXPECT_EQ(host.engine.connections().at(0).info.backend, backend_name());
    };
    const TestServer server(&host.engine, own, tls(false));
    EXPECT_TRUE(is_ok(call(&host.engine, server, of_server)));
    EXPECT_TRUE(fails(call(&host.engine, server, of_stranger), grpc::UNAVAILABLE, "Ssl handshake failed"));
  }
}

TEST_F(GrpcTls, MutualTlsNamesTheClientAndRefusesOthers) {
  const GrpcHost host;
  Mailbox<std::string> names;
  service.on_echo = [&](grpc::ServerContext& context, const std::string&) {
    for (const grpc::string_ref& name : context.auth_context()->GetPeerIdentity())
      names.put({name.data(), name.size()});
  };
  const TestServer server(&host.engine, service, tls(true));
  ASSERT_TRUE(is_ok(call(&host.engine, server, of_server, &of_client)));
  EXPECT_EQ(names.take(), "client.test");
  EXPECT_TRUE(fails(call(&host.engine, server, of_server), grpc::UNAVAILABLE));
  EXPECT_TRUE(fails(call(&host.engine, server, of_server, &of_stranger), grpc::UNAVAILABLE));
}

TEST_F(GrpcTls, EitherSideMayBePlain) {
  const GrpcHost host({.allow_plain = true});
  MirrorService unmoved_service;
  const TestServer moved(&host.engine, service, tls(true));
  const TestServer unmoved(nullptr, unmoved_service, tls(true));
  EXPECT_TRUE(is_ok(call(nullptr, moved, of_server, &of_client)));
  EXPECT_TRUE(is_ok(call(&host.engine, unmoved, of_server, &of_client)));
}

// These credentials look at the endpoint's local address.
TEST_F(GrpcTls, LocalCredentialsAcceptLoopbackOnAWildcardPort) {
  const GrpcHost host;
  const TestServer server(&host.engine, service, {"0.0.0.0:0", grpc::experimental::LocalServerCredentials(LOCAL_TCP)});
  Mirror::Stub stub(
      channel_to(&host.engine, server.address(), test_arguments(), grpc::experimental::LocalCredentials(LOCAL_TCP)));
  EXPECT_TRUE(is_ok(echo(stub)));
}

}  // namespace
}  // namespace cqpoll::test
