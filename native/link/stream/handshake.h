// How a caller and a listener prove to each other that both know the listener's secret, without sending it.
//
//   caller:   Hello      version, who calls whom, a nonce
//   listener: Challenge  version, a nonce, a signature over both nonces
//   caller:   Proof      its own address (with that secret masked), a signature, perhaps a descriptor
#pragma once

#include "base/descriptor.h"
#include "link/address.h"

namespace shoal {

enum class Handshake : uint8_t {
  waiting,
  complete,
  broken,        // the connection ended; worth another try
  stranger,      // the other side is not who it should be
  other_version  // it is, but speaks another protocol
};

struct Hello {
  uint64_t magic, version, from, to;
  Secret nonce;
};

struct Challenge {
  uint64_t magic, version;
  Secret nonce;
  uint64_t signature;
};

struct Proof {
  Address address;
  uint64_t signature;
};

class Caller {
 public:
  Caller(const Address& target, uint64_t own_id);
  // Call whenever the connected socket is ready. When it is complete, finish with prove().
  Handshake advance(int socket);
  bool prove(int socket, const Address& own, int attachment);
  uint64_t their_version() const { return challenge_.version; }

 private:
  Address target_;
  Hello hello_;
  bool greeted_ = false;
  Challenge challenge_{};
  size_t filled_ = 0;
};

class Callee {
 public:
  explicit Callee(const Address& own) : own_(own) {}
  Handshake advance(int socket);
  // Who the caller says it is, once it has shown that it knows this listener's id; else 0.
  uint64_t claimed_id() const { return challenged_ ? hello_.from : 0; }
  const Address& caller() const { return proof_.address; }

  Descriptor attachment;

 private:
  Address own_;
  Hello hello_{};
  bool challenged_ = false;
  Challenge challenge_{};
  Proof proof_{};
  size_t filled_ = 0;
};

}  // namespace shoal
