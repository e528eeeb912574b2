#include "link/tcp/page_lender.h"

#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <signal.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>

namespace shoal {
namespace {

// Linux limits the pages in all of a user's pipes, by default to 64 MiB.
constexpr int kPipeSize = 512 * KiB, kMaxPipes = 4;
// The copy of this many bytes into a socket takes a few microseconds.
constexpr size_t kBytesPerMicrosecondOfRoundTrip = 12 * KiB;

std::atomic<int> pipes = 0;

}  // namespace

PageLender::PageLender() { ++pipes; }
PageLender::~PageLender() { --pipes; }

std::unique_ptr<PageLender> PageLender::create() {
  if (pipes >= kMaxPipes) return nullptr;
  std::unique_ptr<PageLender> lender(new PageLender);
  int ends[2] = {-1, -1};
  lender->read_end_ = Descriptor([&] { return pipe2(ends, O_NONBLOCK | O_CLOEXEC), ends[0]; });
  lender->write_end_ = Descriptor([&] { return ends[1]; });
  return fcntl(ends[1], F_SETPIPE_SZ, kPipeSize) >= kPipeSize ? std::move(lender) : nullptr;
}

size_t PageLender::min_size(int socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  return std::max(kMinSize, info.tcpi_min_rtt * kBytesPerMicrosecondOfRoundTrip);
}

bool PageLender::load(ConstBytes bytes) {
  const iovec part{const_cast<std::byte*>(bytes.data()), bytes.size()};
  const ssize_t loaded = vmsplice(write_end_.number(), &part, 1, SPLICE_F_NONBLOCK);
  in_pipe_ = std::max<ssize_t>(loaded, 0);
  return loaded > 0;
}

ssize_t PageLender::send(int socket) {
  // splice() has no MSG_NOSIGNAL, so SIGPIPE is blocked, and taken if it came.
  sigset_t broken_pipe, before;
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
  const ssize_t sent = splice(read_end_.number(), nullptr, socket, nullptr, in_pipe_, SPLICE_F_NONBLOCK);
  const int error = errno;
  if (const timespec now{}; sent < static_cast<ssize_t>(in_pipe_)) sigtimedwait(&broken_pipe, nullptr, &now);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  in_pipe_ -= std::max<ssize_t>(sent, 0);
  errno = error;
  return sent;
}

}  // namespace shoal
