// The notes between two agents' lanes. The side that asks is the client, and the other the server.
//
// A write or read names its ranges. If they are few and short, the data travels in the request or the reply.
// Else it has a channel of its own, with the request's id.
//
// A client that can reach the server's memory by itself takes a `lease` on each region, and then needs no
// notes until the server recalls it or it has lain idle.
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
  notification,  // its last
  lease,         // keys
  release,       // keys
  // To the client.
  reply,    // the data of an inline read
  refusal,  // a Complaint, and its text
  grant,    // Grants
  recall,   // keys
  // A side with no more use for the connection says `bye`. The other answers `go` if it has none either.
  bye,
  stay,
  go,
};

struct Header {
  Kind kind;
  uint32_t count = 0;
  uint64_t id = 0;
};

struct Range {
  uint64_t key, offset, size;
};

struct Complaint {
  Refusal refusal;
  uint32_t range;
};

struct Grant {
  uint64_t key, size, address;
  OneSided::Target start;
  uint32_t is_granted, is_writable;
};

constexpr size_t kLargestNotification = 64 * MiB;
constexpr size_t kLargestRider = 2 * KiB;  // a notification that travels with its write
constexpr size_t kMaxKeys = 512;           // in one note
constexpr size_t kMaxRequests = 128;       // under way, of one client

constexpr bool is_inline(size_t ranges, size_t size) { return ranges <= 256 && size <= 16 * KiB; }

[[noreturn]] inline void reject_note() { throw Error(Fault::peer, "it sent a malformed request"); }

template <class T>
void put(std::string& note, const T& value) {
  note.append(reinterpret_cast<const char*>(&value), sizeof value);
}

inline std::string_view take_bytes(std::string_view& note, size_t size) {
  if (note.size() < size) reject_note();
  return std::exchange(note, note.substr(size)).substr(0, size);
}

template <class T>
T take(std::string_view& note) {
  T value;
  std::memcpy(&value, take_bytes(note, sizeof value).data(), sizeof value);
  return value;
}

// One end of a connection.
struct Line {
  Link& link;
  const std::shared_ptr<Peer> peer;

  static std::string begin(Header header, size_t room = 0) {
    std::string note;
    note.reserve(sizeof header + room);
    put(note, header);
    return note;
  }

  void send(std::string note) const { link.notify(*peer, std::move(note), Urgency::when_expected); }

  template <class T>
  void send_each(Kind kind, const std::vector<T>& items) const {
    for (size_t first = 0; first < items.size(); first += kMaxKeys) {
      const uint32_t count = std::min(kMaxKeys, items.size() - first);
      send(begin({kind, count}).append(reinterpret_cast<const char*>(&items[first]), count * sizeof(T)));
    }
  }
};

}  // namespace shoal::p2p
