// This process's side of a chunk that travels in messages: the memory itself, or a stage if it is on a
// device.
#pragma once

#include "p2p/commons.h"

namespace shoal::p2p {

class Cargo {
 public:
  explicit Cargo(Desk& desk) : desk_(desk) {}
  ~Cargo();

  // All ranges are in host memory, or none is.
  void add(const Region& region, uint64_t offset, uint64_t size);
  void prepare(bool is_outgoing);
  // While it is busy, nothing else may be called but stop(), and it must be kept.
  bool is_busy() const { return stage_ && stage_->is_busy; }
  std::string_view failure() const { return stage_ ? stage_->failure : std::string_view(); }

  void pack(std::string& note);
  void unpack(std::string_view data);
  void post(const Line& line, uint64_t channel, bool is_outgoing);
  // Of what was posted; `done` only if all of it has moved.
  Status status() const;
  void stop();
  // Puts what has come in its place.
  void store();

 private:
  std::span<const Bytes> parts();

  Desk& desk_;
  size_t size_ = 0;
  std::vector<Bytes> parts_;
  std::shared_ptr<Stage> stage_;
  Link* link_ = nullptr;
  Channel* channel_ = nullptr;
  Transfer transfer_;
};

}  // namespace shoal::p2p
