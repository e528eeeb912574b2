// The interface between all that moves data (collectives, transfers) and the ways to move it.
//
// A link carries messages to peers over channels. Within a channel, sends and receives pair up in the order
// they were posted; across channels, completions come in any order. Each channel has its own credits, so a
// message that nobody receives holds up only its own channel, in bounded memory.
//
// No call blocks. A link is used by one thread at a time.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/buffer.h"
#include "base/list.h"
#include "link/address.h"

namespace shoal {

enum class Status : uint8_t {
  idle,       // never posted
  pending,    // the link may touch its memory; with any other status it does not
  done,       // a send has left the process, and is delivered even if the process exits now
  truncated,  // the message was longer than the receive; `size` is its true length
  cancelled,  // here, or midway by the sender
  peer_lost,
};

struct Loss {
  bool exited = true;  // false if the connection failed for another reason
  std::string detail;
};

class Peer {
 public:
  virtual ~Peer() = default;
  // Set once the peer is gone for good. What it sent before can still be received.
  std::optional<Loss> loss;
};

class Channel {
 protected:
  ~Channel() = default;
};

// A received message in the link's own memory. Link calls may move it, so read `data` afresh after each.
struct Loan : Recycled {
  virtual ~Loan() = default;
  const std::byte* data = nullptr;
  size_t size = 0;
};

// Keeps memory ready for a link that must pin it. Outlives the transfers that name it.
struct Registration {
  virtual ~Registration() = default;
  // By these a peer names the memory and its first byte.
  uint64_t key = 0, start = 0;
};

enum class Writers : uint8_t { none, owner, peers };

// One send or receive. The caller owns it and keeps it in place while it is pending.
struct Transfer : Listed<Transfer> {
  void use(Bytes memory) {
    only_part = memory;
    use({&only_part, 1});
  }
  // A scatter/gather list, which must outlive the transfer.
  void use(std::span<const Bytes> list) {
    parts = list;
    capacity = 0;
    for (Bytes part : list) capacity += part.size();
    lent = false;
  }
  // Receive up to `most` bytes as a `loan`. On shared memory that copies nothing.
  void use_loan(size_t most) {
    parts = {};
    capacity = most;
    lent = true;
  }

  std::span<const Bytes> parts;
  size_t capacity = 0;
  const Registration* registration = nullptr;
  bool lent = false;

  Status status = Status::idle;
  size_t size = 0;  // bytes moved so far; a receive may be larger than its send
  std::unique_ptr<Loan> loan;

  // The link's own notes.
  Bytes only_part;
  Channel* channel = nullptr;
  bool sending = false;
  size_t part = 0, part_offset = 0;
};

// Reads and writes of a peer's registered memory, for links that can do them without its help.
// A write is done once its bytes are in place. To cancel either is to lose the peer.
class OneSided {
 public:
  struct Target {
    uint64_t key;
    uint64_t position;  // the registration's start, plus an offset
  };
  virtual void read(Peer& peer, Target from, Transfer& into) = 0;
  virtual void write(Peer& peer, Target to, Transfer& from) = 0;

 protected:
  ~OneSided() = default;
};

// Room for a message in the link's own memory.
struct Slot {
  std::byte* data = nullptr;  // on a cache line, if the message is longer than a few
  bool streaming = false;     // whether it is best written past the caches
};

struct Event {
  enum class Kind : uint8_t { note, lost } kind;
  std::shared_ptr<Peer> peer;
  std::string note;
};

enum class Urgency : uint8_t {
  when_expected,  // seen when the peer next polls, or at once if it sleeps expecting messages
  wake,           // also wakes a peer that expects nothing
};

class Link {
 public:
  static constexpr size_t kLargestNote = 32 * KiB;

  virtual ~Link() = default;
  virtual std::string_view name() const = 0;

  // Starts to connect. Adding an address again gives the same peer, until that is lost. The other side need
  // not add this one: it meets it in an Event.
  virtual std::shared_ptr<Peer> add_peer(const Address& address) = 0;
  // Both sides lose each other, and their pending transfers end.
  virtual void remove_peer(Peer& peer) = 0;

  // Both sides name a channel by the same id, used once. Close it after its transfers have ended, and before
  // letting go of its peer.
  virtual Channel& open(Peer& peer, uint64_t id) = 0;
  virtual void close(Channel& channel) = 0;

  virtual void send(Channel& channel, Transfer& transfer) = 0;
  virtual void receive(Channel& channel, Transfer& transfer) = 0;
  virtual void cancel(Transfer& transfer) = 0;

  // A slot in which to build the channel's next message in place, with null data if there is none now: then
  // use send(). No other call may come between borrow() and commit().
  virtual Slot borrow(Channel&, size_t /*size*/) { return {}; }
  virtual void commit(Channel&, size_t /*size*/) {}

  // A note is a short message that needs no receive and no credit. Notes to one peer stay in order.
  virtual void notify(Peer& peer, std::string note, Urgency urgency) = 0;
  // Whether all notes to `peer` have left the process, or never will.
  virtual bool notes_sent(const Peer& peer) const = 0;

  virtual std::unique_ptr<Registration> register_memory(Bytes, Writers) {
    return std::make_unique<Registration>();
  }
  virtual OneSided* one_sided() { return nullptr; }

  // poll() takes in what has arrived, and flush() sends what has been posted, so that it leaves in batches.
  // Each does a bounded amount of work, and says whether it did any.
  virtual bool poll(std::vector<Event>& events) = 0;
  virtual bool flush() = 0;
  // Whether something still waits to leave.
  virtual bool busy() const = 0;

  // To sleep: unless prepare_sleep() says no, wait for descriptor() to be readable. Then call end_sleep().
  // Unless `expecting`, messages may leave the sleeper alone.
  virtual int descriptor() const = 0;
  virtual bool prepare_sleep(bool expecting) = 0;
  virtual void end_sleep() = 0;
};

}  // namespace shoal
