#include "base/cross_memory.h"

#include <atomic>
#include <cerrno>

namespace shoal {
namespace {

// A probe costs as much as a short copy, and no process id is reused this quickly.
constexpr Duration kProbeInterval = 1ms;

}  // namespace

int CrossMemory::probe() const {
  uint64_t found = 0;
  const iovec local{&found, sizeof found}, remote{reinterpret_cast<void*>(mark_address), sizeof found};
  if (process_vm_readv(pid, &local, 1, &remote, 1, 0) < 0 && errno != EFAULT) return errno;
  return found == mark ? 0 : ESRCH;
}

int CrossMemory::copy(bool is_write, std::span<const iovec> local, std::span<const iovec> remote) const {
  if (const Time now = Clock::now(); now - std::atomic_ref(seen).load() > kProbeInterval) {
    if (const int error = probe()) return error;
    std::atomic_ref(seen).store(now);
  }
  size_t size = 0;
  for (const iovec& part : local) size += part.iov_len;
  const ssize_t copied = (is_write ? process_vm_writev : process_vm_readv)(pid, local.data(), local.size(),
                                                                           remote.data(), remote.size(), 0);
  if (copied == static_cast<ssize_t>(size)) return 0;
  const int error = copied < 0 ? errno : EFAULT;
  return probe() == ESRCH ? ESRCH : error;
}

}  // namespace shoal
