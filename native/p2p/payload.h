// This process's data for a chunk that travels in messages. It is the registered memory itself, or a staging
// buffer if that memory is on a GPU or another accelerator.
#pragma once

#include "p2p/shared_state.h"

namespace shoal::p2p {

class Payload {
 public:
  explicit Payload(WorkerState& worker) : worker_(worker) {}
  ~Payload();

  // Either all of a payload's ranges are in host memory, or none is.
  void add(const Region& region, uint64_t offset, uint64_t size);
  void prepare(bool is_outgoing);
  // While a device copy is running, the payload must be kept alive, and only stop() may be called.
  bool is_busy() { return copy_ ? copy_->is_busy() : stage_ && stage_->is_busy; }
  std::string_view failure() const {
    return copy_ ? copy_->failure() : stage_ ? stage_->failure : std::string_view();
  }

  // pack() and unpack() move inline data. post() moves all other data, over a channel of its own.
  void pack(std::string& message);
  void unpack(std::string_view data);
  void post(const Connection& connection, uint64_t channel, bool is_outgoing);
  // The status of the posted transfer. It is `done` only if all the bytes have moved.
  Status status() const;
  void stop();
  // Copies the received data to its device, if it was staged.
  void store();

 private:
  std::span<const Bytes> parts();
  void copy_on_gpu(bool is_fetch);

  WorkerState& worker_;
  size_t size_ = 0;
  std::vector<Bytes> parts_;
  std::shared_ptr<Stage> stage_;  // on the staged path
  std::shared_ptr<const Gpu> gpu_;
  std::optional<DeviceCopy> copy_;  // on the direct path
  std::vector<Bytes> on_gpu_;
  Link* link_ = nullptr;
  Channel* channel_ = nullptr;
  Transfer transfer_;
};

}  // namespace shoal::p2p
