// The control messages between two agents' workers. The *client* asks, and the *server* answers.
//
// A write or read names its ranges. If they are few and short, the data travels inline, in the request or the
// reply. Otherwise it gets a channel of its own, with the request's id.
//
// A client that can reach the server's memory by itself takes a *lease* on each region. It then needs no
// messages until the server recalls the lease, or the lease has been idle.
#pragma once

#include <cstring>

#include "p2p/job.h"

namespace shoal::p2p {

enum class Kind : uint32_t {
  // To the server.
  write,  // ranges, the data if it is inline, and perhaps a notification
  read,   // ranges
  cancel,
  text,          // the next part of a long notification
  notification,  // the last part of a notification
  lease,         // keys
  release,       // keys
  // To the client.
  reply,    // the data of an inline read
  refusal,  // a RefusalInfo, and its text
  grant,    // Grants
  recall,   // keys
  // To close, either side sends `bye`. The other answers `go` if it agrees, or else `stay`.
  bye,
  stay,
  go,
};

struct Header {
  Kind kind;
  uint32_t count = 0;  // of the ranges, keys or Grants in the body
  uint64_t id = 0;     // of the request
};

struct Range {
  uint64_t key, offset, size;
};

struct RefusalInfo {
  Refusal refusal;
  uint32_t range;  // the index of the refused range
};

struct Grant {
  uint64_t key, size, address;
  OneSided::Target start;
  uint16_t is_granted, is_writable;
  uint32_t is_on_device;
  device::Export exported;
};

constexpr size_t kMaxNotificationSize = 64 * MiB;
constexpr size_t kMaxInlineText = 2 * KiB;  // of a notification that travels with its write, or of a refusal
constexpr size_t kMaxKeys = 128;            // in one message
constexpr size_t kMaxRequests = 128;        // in flight from one client

static_assert(sizeof(Header) + kMaxKeys * sizeof(Grant) <= Link::kMaxControlSize);

constexpr bool is_inline(size_t ranges, size_t size) { return ranges <= 256 && size <= 16 * KiB; }

[[noreturn]] inline void reject_message() { throw Error(Fault::peer, "it sent a malformed request"); }

void put(std::string& message, const auto& value) { message += as_chars(bytes_of(value)); }

inline std::string_view take_bytes(std::string_view& message, size_t size) {
  if (message.size() < size) reject_message();
  return std::exchange(message, message.substr(size)).substr(0, size);
}

template <class T>
T take(std::string_view& message) {
  T value;
  std::memcpy(&value, take_bytes(message, sizeof value).data(), sizeof value);
  return value;
}

// Starts a message with its header, and reserves `room` for its body.
inline std::string make_message(Header header, size_t room = 0) {
  std::string message;
  message.reserve(sizeof header + room);
  put(message, header);
  return message;
}

// A peer, and the link that leads to it.
struct Connection {
  Link& link;
  const std::shared_ptr<Peer> peer;

  void send(std::string message) const {
    link.send_control(*peer, std::move(message), Urgency::when_expected);
  }

  template <class T>
  void send_each(Kind kind, const std::vector<T>& items) const {
    for (size_t first = 0; first < items.size(); first += kMaxKeys) {
      const uint32_t count = std::min(kMaxKeys, items.size() - first);
      send(make_message({kind, count})
               .append(reinterpret_cast<const char*>(&items[first]), count * sizeof(T)));
    }
  }
};

}  // namespace shoal::p2p
