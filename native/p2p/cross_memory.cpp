#include "p2p/cross_memory.h"

#include <cerrno>

namespace shoal::p2p {

int CrossMemory::probe() const {
  uint64_t found = 0;
  const iovec local{&found, sizeof found}, remote{reinterpret_cast<void*>(mark_address), sizeof found};
  if (process_vm_readv(pid, &local, 1, &remote, 1, 0) < 0 && errno != EFAULT) return errno;
  return found == mark ? 0 : ESRCH;
}

int CrossMemory::copy(bool writing, std::span<const iovec> local, std::span<const iovec> remote) const {
  if (const int error = probe()) return error;
  size_t size = 0;
  for (const iovec& part : local) size += part.iov_len;
  const ssize_t copied =
      (writing ? process_vm_writev : process_vm_readv)(pid, local.data(), local.size(), remote.data(), remote.size(), 0);
  if (copied == static_cast<ssize_t>(size)) return 0;
  const int error = copied < 0 ? errno : EFAULT;
  return probe() == ESRCH ? ESRCH : error;
}

}  // namespace shoal::p2p
