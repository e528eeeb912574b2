#include "link/shm/single_copy.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <thread>
#include <utility>

namespace shoal {
namespace {

using State = SharedCopy::State;
using Unclaimed = SharedCopy::Unclaimed;

// A message of this size exceeds the link's credit, so it waits for its receive in the ring too.
constexpr size_t kMinSize = 384 * KiB;
// How long a thread that may be inside the kernel's copy, but is not running, is waited for.
constexpr Duration kMaxBlockedCopy = 1s;

// Returns the index of the first or the last unclaimed chunk, which the caller must then copy.
std::optional<uint32_t> claim(std::atomic<Unclaimed>& unclaimed, bool from_back) {
  for (Unclaimed seen = unclaimed; seen.front < seen.back;) {
    const Unclaimed rest{seen.front + !from_back, seen.back - from_back};
    if (unclaimed.compare_exchange_weak(seen, rest)) return from_back ? rest.back : seen.front;
  }
  return std::nullopt;
}

bool is_all_claimed(const SharedCopy& shared) {
  const Unclaimed seen = shared.unclaimed;
  return seen.front == seen.back;
}

// Marks that one side may have a chunk, while it exists.
struct Claiming {
  explicit Claiming(SharedCopy::Side& side) : side(side) { side.has_claim = true; }
  ~Claiming() { side.has_claim = false; }
  SharedCopy::Side& side;
};

// Returns an errno, or 0. The other side cancels the copy by making `may_copy` false, and calling revoke().
int copy_chunk(SharedCopy& shared, bool is_write, uint32_t chunk, size_t threads, auto may_copy) {
  SharedCopy::Side &own = is_write ? shared.sender : shared.receiver,
                   &other = is_write ? shared.receiver : shared.sender;
  const size_t start = chunk * shared.chunk_size;
  std::atomic<int> error = 0;
  for_parts_in_parallel(
      threads, std::min(shared.chunk_size, shared.size - start),
      [&](size_t index, size_t offset, size_t size) {
        SharedCopy::Copier& copier = own.copiers[index];
        const iovec local{reinterpret_cast<void*>(own.address + start + offset), size};
        copier.thread = syscall(SYS_gettid);
        copier.remote.iov_base = reinterpret_cast<void*>(other.address + start + offset);
        std::atomic_ref(copier.remote.iov_len).store(size);
        if (const int result =
                may_copy() ? other.memory.copy(is_write, {&local, 1}, {&copier.remote, 1}) : ECANCELED)
          error = result;
        copier.thread = 0;
      });
  return error;
}

// The letter for the thread's state in /proc, such as R for running. If that is unknown, it is D for blocked.
char state_of_thread(pid_t process, pid_t thread) {
  std::string line;
  std::getline(std::ifstream(concat("/proc/", process, "/task/", thread, "/stat")), line);
  const size_t name_end = line.rfind(") ");
  return name_end == std::string::npos ? 'D' : line[name_end + 2];
}

// Returns once `other` cannot touch this process's memory. Waiting until it says so would take for ever if it
// has been stopped. So the range that it passes to the kernel is emptied, and only a system call that has
// already read that range is waited for. A thread in such a call is neither stopped nor asleep.
void revoke(SharedCopy::Side& other) {
  for (SharedCopy::Copier& copier : other.copiers) std::atomic_ref(copier.remote.iov_len).store(0);
  const Time start = Clock::now();
  for (SharedCopy::Copier& copier : other.copiers) {
    while (const pid_t thread = copier.thread) {
      if (other.memory.probe() == ESRCH) return;
      const char state = state_of_thread(other.memory.pid, thread);
      if (state != 'R' && (state != 'D' || Clock::now() - start > kMaxBlockedCopy)) break;
      std::this_thread::sleep_for(50us);
    }
  }
}

}  // namespace

// ---- The sender

CopySender::CopySender(Session& session, SharedCopy& shared, const CopyOptions& options)
    : session_(session), shared_(shared), options_(options) {
  if (options.own_memory) shared_.sender.memory = *options.own_memory;
}

bool CopySender::offer(SessionChannel& channel) {
  const Transfer& send = channel.sends.front();
  if (send.capacity < kMinSize || send.size > 0 || send.parts.size() != 1 || channel.was_held || channel_ ||
      !options_.own_memory || shared_.is_refused || shared_.state != State::ended) {
    return false;
  }
  shared_.sender.address = reinterpret_cast<uintptr_t>(send.parts[0].data());
  shared_.size = send.capacity;
  shared_.moved = 0;
  shared_.is_withdrawn = false;
  shared_.state = State::offered;
  session_.hold(*(channel_ = &channel));
  return true;
}

bool CopySender::has_work() const {
  if (!channel_) return false;
  const State state = shared_.state;
  return state == State::ended || (state == State::accepted && can_write_ && !is_all_claimed(shared_));
}

bool CopySender::advance(bool may_write) {
  const State state = shared_.state;
  const size_t arrived = shared_.moved - channel_->sends.front().size;
  session_.skip(*channel_, arrived);
  if (state == State::ended) {
    session_.release(*std::exchange(channel_, nullptr));
    return true;
  }
  return (may_write && state == State::accepted && has_work() && write_chunk()) || arrived > 0;
}

bool CopySender::write_chunk() {
  const Claiming claiming(shared_.sender);
  const std::optional<uint32_t> index = claim(shared_.unclaimed, /*from_back=*/true);
  if (!index) return false;
  const auto is_accepted = [&] { return shared_.state == State::accepted; };
  if (copy_chunk(shared_, /*is_write=*/true, *index, options_.threads, is_accepted) == 0) return true;
  // The kernel may allow only the other direction, so the receiver gets the chunk back.
  if (is_accepted()) can_write_ = false;
  for (Unclaimed seen = shared_.unclaimed;
       !shared_.unclaimed.compare_exchange_weak(seen, {seen.front, seen.back + 1});) {
  }
  return true;
}

void CopySender::withdraw() {
  if (!std::exchange(channel_, nullptr)) return;
  shared_.is_withdrawn = true;
  revoke(shared_.receiver);
}

void CopySender::detach(Transfer& send) {
  if (!channel_ || &channel_->sends.front() != &send) return;
  SessionChannel& channel = *channel_;
  withdraw();
  // The receiver may have a part of the message. The session abandons only a message that has begun.
  if (send.size == 0) session_.skip(channel, 1);
  session_.release(channel);
}

// ---- The receiver

CopyReceiver::CopyReceiver(Session& session, SharedCopy& shared, const CopyOptions& options)
    : tuner(options.is_forced), session_(session), shared_(shared), threads_(options.threads) {
  if (options.own_memory) shared_.receiver.memory = *options.own_memory;
  shared_.is_refused = !options.own_memory;
}

void CopyReceiver::on_offer(uint64_t channel) { channel_ = channel; }

bool CopyReceiver::has_work() {
  if (!channel_) return false;
  if (shared_.is_withdrawn || session_.is_closed(*channel_)) return true;
  if (shared_.state == State::offered) return !session_.has_no_receive(*channel_);
  return !is_all_claimed(shared_) || !shared_.sender.has_claim;
}

bool CopyReceiver::advance() {
  if (!has_work()) return false;
  const bool is_wanted = !shared_.is_withdrawn && !session_.is_closed(*channel_);
  if (!is_wanted || !(shared_.state == State::offered ? accept() : read_chunk())) end();
  return true;
}

// These two return whether the copy goes on.
bool CopyReceiver::accept() {
  const Bytes destination = clip(session_.destination(*channel_), 0, shared_.size);
  if (shared_.is_refused || destination.size() < kMinSize) return false;
  shared_.size = tuner.begin(*channel_, destination.size());
  if (shared_.size == 0) return false;
  shared_.receiver.address = reinterpret_cast<uintptr_t>(destination.data());
  shared_.chunk_size = threads_ * (shared_.size < 8 * MiB ? 256 * KiB : 1 * MiB);
  shared_.unclaimed = {0, static_cast<uint32_t>(ceil_div(shared_.size, shared_.chunk_size))};
  shared_.state = State::accepted;
  return true;
}

bool CopyReceiver::read_chunk() {
  const std::optional<uint32_t> index = claim(shared_.unclaimed, /*from_back=*/false);
  if (!index) {
    // The sender may still be writing its last chunk, or have just given it back.
    if (shared_.sender.has_claim || !is_all_claimed(shared_)) return true;
    place_up_to(shared_.size);
    return false;
  }
  const Claiming claiming(shared_.receiver);
  const Time start = Clock::now();
  if (const int error =
          copy_chunk(shared_, /*is_write=*/false, *index, threads_, [&] { return !shared_.is_withdrawn; })) {
    if (error != EFAULT && error != ECANCELED) shared_.is_refused = true;
    return false;
  }
  const uint64_t moved = std::min((*index + 1) * shared_.chunk_size, shared_.size);
  tuner.on_read(moved - shared_.moved, Clock::now() - start);
  place_up_to(moved);
  return true;
}

void CopyReceiver::place_up_to(uint64_t moved) {
  for (uint64_t placed = shared_.moved; placed < moved;) {
    const auto size = static_cast<uint32_t>(std::min<uint64_t>(moved - placed, 1 << 30));
    session_.on_placed({FrameKind::more, size, *channel_});
    placed += size;
  }
  shared_.moved = moved;
}

void CopyReceiver::end() {
  if (!std::exchange(channel_, std::nullopt)) return;
  const bool is_unfinished = shared_.state == State::accepted && shared_.moved < shared_.size;
  shared_.state = State::ended;
  if (is_unfinished) revoke(shared_.sender);
}

void CopyReceiver::detach_receives(const SessionChannel& channel) {
  if (channel_ == channel.id) end();
}

}  // namespace shoal
