#include "link/spray/udp.h"

#include <netinet/in.h>
#include <netinet/udp.h>

namespace shoal::spray {
namespace {

constexpr int kWantedBuffer = 4 * MiB;
constexpr size_t kBatch = 16, kSlot = 64 * KiB;

}  // namespace

UdpSocket::UdpSocket(const SocketAddress& own, bool offloads)
    : socket_(open_socket(own.storage.ss_family, SOCK_DGRAM)) {
  if (socket_ && bind(number(), own.get(), own.size) != 0) socket_.close();
  if (!socket_) return;
  has_gso_ = offloads && set_option(number(), SOL_UDP, UDP_SEGMENT, 0);
  if (offloads) set_option(number(), SOL_UDP, UDP_GRO, 1);
  set_option(number(), SOL_SOCKET, SO_RCVBUF, kWantedBuffer);
  set_option(number(), SOL_SOCKET, SO_SNDBUF, kWantedBuffer);
  // With timestamps, the time that a packet waits for this process does not count as the network's delay.
  set_option(number(), SOL_SOCKET, SO_TIMESTAMPNS, 1);
}

// Half of the size that the kernel reports is for its own bookkeeping.
size_t UdpSocket::capacity() const { return get_option(number(), SOL_SOCKET, SO_RCVBUF) / 2; }

bool UdpSocket::send(const SocketAddress& to, std::span<const ConstBytes> parts) {
  const size_t count = parts.size() / 2;
  Array<iovec> pieces(parts.size());
  for (size_t index = 0; index < parts.size(); ++index) {
    pieces[index] = {const_cast<std::byte*>(parts[index].data()), parts[index].size()};
  }
  const msghdr whole{const_cast<sockaddr*>(to.get()), to.size, pieces.data(), pieces.size()};
  bool fits = true;
  if (count > 1 && has_gso_) {
    const uint16_t packet_size = parts[0].size() + parts[1].size();
    if (send_with(number(), whole, SOL_UDP, UDP_SEGMENT, packet_size) >= 0) return true;
    // EIO means that the network card cannot compute checksums. An unknown error counts as a lost packet.
    has_gso_ = errno != EIO;
    fits = errno != EINVAL && errno != EMSGSIZE;
    if (has_gso_ && fits) return true;
  }
  Array<mmsghdr> messages(count);
  for (size_t index = 0; index < count; ++index) {
    messages[index] = {{whole.msg_name, whole.msg_namelen, &pieces[2 * index], 2}};
  }
  sendmmsg(number(), messages.data(), count, 0);
  return fits;
}

void UdpSocket::receive(const Sink& sink) {
  struct Control {
    alignas(cmsghdr) char bytes[CMSG_SPACE(sizeof(timespec)) + CMSG_SPACE(sizeof(int))];
  } controls[kBatch];
  const Buffer slots(kBatch * kSlot);
  iovec pieces[kBatch];
  mmsghdr messages[kBatch];
  for (size_t index = 0; index < kBatch; ++index) {
    pieces[index] = {slots.data() + index * kSlot, kSlot};
    messages[index] = {{nullptr, 0, &pieces[index], 1, &controls[index], sizeof(Control)}};
  }
  const int count = recvmmsg(number(), messages, kBatch, 0, nullptr);
  const Time now = Clock::now();
  const Duration wall = std::chrono::system_clock::now().time_since_epoch();
  for (int index = 0; index < count; ++index) {
    msghdr& message = messages[index].msg_hdr;
    const Bytes whole = clip(slots.span(), index * kSlot, messages[index].msg_len);
    int size = whole.size();
    Duration waited{};
    for (cmsghdr* option = CMSG_FIRSTHDR(&message); option; option = CMSG_NXTHDR(&message, option)) {
      if (option->cmsg_level == SOL_UDP) {
        std::memcpy(&size, CMSG_DATA(option), sizeof size);
      } else if (timespec stamp; option->cmsg_type == SCM_TIMESTAMPNS) {
        std::memcpy(&stamp, CMSG_DATA(option), sizeof stamp);
        waited = std::max(wall - std::chrono::seconds(stamp.tv_sec) - Duration(stamp.tv_nsec), Duration());
      }
    }
    for (size_t at = 0; at < whole.size() && size > 0; at += size)
      sink(clip(whole, at, size), now - waited, now);
  }
}

size_t max_packet_size(const SocketAddress& to) {
  const bool is_v4 = to.storage.ss_family == AF_INET;
  const Descriptor socket = open_socket(to.storage.ss_family, SOCK_DGRAM);
  if (!socket || connect(socket.number(), to.get(), to.size) != 0) return kSafePacket;
  const int mtu = is_v4 ? get_option(socket.number(), IPPROTO_IP, IP_MTU)
                        : get_option(socket.number(), IPPROTO_IPV6, IPV6_MTU);
  return std::max(mtu - (is_v4 ? 28 : 48), 0);  // less the IP and UDP headers
}

}  // namespace shoal::spray
