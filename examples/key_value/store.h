#pragma once

#include <cqpoll/protobuf.h>
#include <key_value.pb.h>

#include <mutex>
#include <string>
#include <unordered_map>

namespace example {

// Keeps each value in the buffers in which it arrived, and sends it from there. Any thread may call.
class Store final : public KeyValue {
 public:
  void Put(google::protobuf::RpcController* base, const Key* key, Version* version,
           google::protobuf::Closure* done) override {
    auto& call = static_cast<cqpoll::rpc::Controller&>(*base);
    call.response_metadata() = call.request_metadata();
    Entry entry{std::move(call.request_attachment()),
                std::string(call.peer_data()).append("@").append(call.peer_address())};
    entry.value.shrink_to_fit();  // so that a short value does not keep a whole receive buffer
    if (!insert(key->key(), std::move(entry), *version)) call.fail(STORE_FULL, "the store holds at most 1 GiB");
    done->Run();
  }

  void Get(google::protobuf::RpcController* base, const Key* key, Version* version,
           google::protobuf::Closure* done) override {
    auto& call = static_cast<cqpoll::rpc::Controller&>(*base);
    call.response_metadata() = call.request_metadata();
    std::unique_lock lock(mutex_);
    if (const auto found = entries_.find(key->key()); found != entries_.end()) {
      call.response_attachment() = found->second.value.share();
      call.response_metadata()["written-by"] = found->second.writer;
      version->set_version(found->second.version);
    } else {
      call.fail(NO_SUCH_KEY, "there is no such key");
    }
    lock.unlock();
    done->Run();
  }

 private:
  struct Entry {
    cqpoll::Message value;
    std::string writer;
    std::uint64_t version = 0;
    std::size_t bytes = 0;
  };

  bool insert(const std::string& key, Entry entry, Version& version) {
    constexpr std::size_t kCapacity = std::size_t{1} << 30;
    entry.bytes = sizeof(Entry) + key.size() + entry.writer.size() + entry.value.footprint();
    const std::lock_guard lock(mutex_);
    const auto old = entries_.find(key);
    const std::size_t bytes = bytes_ + entry.bytes - (old != entries_.end() ? old->second.bytes : 0);
    if (bytes > kCapacity) return false;
    bytes_ = bytes;
    entry.version = ++puts_;
    version.set_version(entry.version);
    entries_[key] = std::move(entry);
    return true;
  }

  std::mutex mutex_;
  std::unordered_map<std::string, Entry> entries_;
  std::size_t bytes_ = 0;
  std::uint64_t puts_ = 0;
};

}  // namespace example
