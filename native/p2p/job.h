// A job is one read or write, or a notification by itself.
//
// Its blocks are merged where they touch and cut where they are long, which gives *pieces*. A run of pieces
// is a *chunk*, and the workers take chunks in turn. The notification is sent once every chunk has ended.
#pragma once

#include "base/completion_queue.h"
#include "p2p/blocks.h"

namespace shoal::p2p {

struct Piece {
  Region* local;
  const Region* remote;
  uint64_t local_offset, remote_offset, size;
};

// On each side, a chunk lies wholly in host memory or wholly on one device.
struct Chunk {
  std::span<const Piece> pieces;
  size_t size = 0;
  bool is_mapped = false;  // Then a local GPU has mapped the remote side, and the chunk may be much longer.
};

// Why a copy is refused. A `stale` region is no longer registered.
enum class Refusal : uint32_t { none, stale, out_of_bounds, read_only, copy_failed };

Refusal check_access(uint64_t offset, uint64_t size, uint64_t whole, bool is_writable, bool is_write);
std::string explain(Refusal refusal, const Region& region);
Error lost(const Remote& remote, const Loss& loss);
Error removed(const Remote& remote);

class Job {
 public:
  static constexpr size_t kShort = 256 * KiB, kMaxChunkSize = 1 * MiB;
  static constexpr size_t kMaxMappedSize = 2048 * MiB, kMaxMappedPieces = 16 * KiB;

  // Throws unless the two lists pair up, and their regions allow this access.
  Job(ChangeSignal& changes, uint64_t agent, bool is_write, const Blocks& local, const Blocks& remote,
      size_t workers);
  Job(ChangeSignal& changes, std::shared_ptr<Remote> remote) : remote(std::move(remote)), changes_(changes) {}

  // A short job runs on its caller's thread, as far as it can without waiting.
  bool is_short() const { return chunks_.size() <= 1 && bytes <= kShort; }
  size_t chunks() const { return chunks_.size(); }
  bool has_more() const { return next_ < chunks_.size(); }
  const Chunk* take();
  // Counts chunks as finished. After the last it returns true, and the caller must notify the peer or end().
  bool finish_chunks(size_t chunks = 1);
  bool owes_notification() const { return notification && !has_failed_; }

  // After fail(), no more chunks are taken, and the job ends when those in flight have.
  void fail(const Error& error);
  // cancel() also abandons the chunks in flight.
  void cancel(const Error& error);
  void end();
  void watch(std::shared_ptr<CompletionQueue> queue, uint64_t token);

  bool is_cancelled() const { return is_cancelled_; }
  bool has_ended() const { return has_ended_; }
  const std::optional<Error>& error() const { return error_; }  // once it has ended

  std::shared_ptr<Remote> remote;  // null if it has no blocks
  const bool is_write = false;
  std::optional<std::string> notification;  // the sender's name, a zero byte, and the message
  uint64_t bytes = 0;
  size_t merged_blocks = 0;
  const Time started = Clock::now();
  Time ended;
  std::atomic<Time> last_poll{};

 private:
  void check_and_pin(uint64_t agent, const std::shared_ptr<Region>& local, const Region& remote);
  void cut(const std::vector<Piece>& merged, size_t chunk_size);

  ChangeSignal& changes_;
  std::shared_ptr<const Regions> remote_regions_;
  std::vector<Pin> pins_;
  std::vector<Piece> pieces_;
  std::vector<Chunk> chunks_;
  std::atomic<size_t> next_ = 0, unfinished_ = 0;
  std::atomic<bool> has_failed_ = false, is_cancelled_ = false, has_ended_ = false;

  std::mutex mutex_;
  std::optional<Error> error_;
  std::vector<std::pair<std::shared_ptr<CompletionQueue>, uint64_t>> watchers_;
};

}  // namespace shoal::p2p
