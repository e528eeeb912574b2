#include "link/tcp/socket_io.h"

#include <sys/uio.h>

namespace shoal {
namespace {

constexpr size_t kMaxPayloadSize = 256 * KiB;
constexpr size_t kBatchBytes = 512 * KiB;
constexpr size_t kBatchParts = 256;
constexpr size_t kReadBudget = 1 * MiB;
constexpr size_t kStagingSize = 64 * KiB;
// Each read also asks for this many bytes after the known destination, which fits a 4 KiB message and its
// headers. They land in the staging buffer and are copied twice, so the number is small.
constexpr size_t kLookAhead = 5 * KiB;

}  // namespace

SocketWriter::~SocketWriter() {
  for (Outgoing& outgoing : batch_) {
    if (outgoing.source) outgoing.source->status = Status::peer_lost;
  }
}

bool SocketWriter::pump_out() {
  while (connection_.has_output() && batch_bytes_ < kBatchBytes && batch_.size() < kBatchParts / 2) {
    batch_.push_back(connection_.take_frame(kMaxPayloadSize));
    batch_bytes_ += batch_.back().frame.size;
  }
  if (batch_.empty()) return false;

  iovec parts[kBatchParts];
  size_t count = 0, skip = written_;
  auto add = [&](ConstBytes bytes) {
    const size_t skipped = std::min(skip, bytes.size());
    skip -= skipped;
    if (skipped == bytes.size() || count == kBatchParts) return;
    parts[count++] = {const_cast<std::byte*>(bytes.data()) + skipped, bytes.size() - skipped};
  };
  for (Outgoing& outgoing : batch_) {
    add(bytes_of(outgoing.frame));
    outgoing.for_each_part(add);
  }
  const msghdr message{.msg_iov = parts, .msg_iovlen = count};
  const ssize_t sent = sendmsg(connection_.out_socket.number(), &message, MSG_NOSIGNAL);
  blocked_ = sent < 0;
  if (sent < 0) {
    on_send_error(connection_.out_socket.number());
    return false;
  }
  written_ += sent;
  while (!batch_.empty() && written_ >= sizeof(Frame) + batch_.front().frame.size) {
    written_ -= sizeof(Frame) + batch_.front().frame.size;
    batch_bytes_ -= batch_.front().frame.size;
    connection_.on_sent(batch_.front());
    batch_.pop_front();
  }
  return true;
}

void SocketWriter::detach(Transfer& transfer) {
  for (Outgoing& outgoing : batch_) {
    if (outgoing.source == &transfer) outgoing.detach_source();
  }
}

bool SocketReader::pump_in() {
  const Buffer staging(kStagingSize);
  size_t total = 0;
  while (!ended_ && total < kReadBudget) {
    const bool in_data = in_payload_ && frame_.carries_data();
    Bytes rooms[kBatchParts];
    const size_t count = in_data ? connection_.destinations(frame_.channel, frame_.size, rooms) : 0;
    // Handling a control message may post the receive, which spares this data two copies.
    if (in_data && count == 0 && total > 0 && !connection_.control_received.empty()) break;
    iovec parts[kBatchParts + 1];
    size_t direct = 0;
    for (size_t index = 0; index < count; direct += rooms[index++].size())
      parts[index] = {rooms[index].data(), rooms[index].size()};
    const size_t staged = in_data && count == 0 ? kStagingSize : kLookAhead;
    parts[count] = {staging.data(), staged};
    msghdr message{.msg_iov = parts, .msg_iovlen = count + 1};
    const ssize_t got = recvmsg(connection_.in_socket.number(), &message, 0);
    if (would_block(got)) break;
    if (got < 0 && errno != ECONNRESET) throw Error(Fault::peer, errno_text(errno));
    ended_ = got <= 0;
    if (ended_) break;
    total += got;
    const size_t placed = std::min<size_t>(got, direct);
    if (placed > 0) connection_.on_placed(cut(placed));
    parse({staging.data(), got - placed});
    if (static_cast<size_t>(got) < direct + staged) break;
  }
  return total > 0;
}

// Returns the next `size` bytes of the current frame, as a frame of their own.
Frame SocketReader::cut(size_t size) {
  frame_.size -= size;
  in_payload_ = frame_.size > 0;
  return {in_payload_ ? FrameKind::more : frame_.kind, static_cast<uint32_t>(size), frame_.channel};
}

void SocketReader::parse(ConstBytes bytes) {
  auto gather = [&](size_t wanted) {
    const size_t size = std::min(wanted - partial_.size(), bytes.size());
    partial_.append(as_chars(bytes.first(size)));
    bytes = bytes.subspan(size);
    return partial_.size() == wanted;
  };
  while (!bytes.empty()) {
    if (!in_payload_) {
      if (!gather(sizeof frame_)) return;
      std::memcpy(&frame_, partial_.data(), sizeof frame_);
      partial_.clear();
      in_payload_ = true;
      if (frame_.size > kMaxPayloadSize) reject_frame();
      if (frame_.size > 0 && bytes.empty()) return;
    }
    if (frame_.carries_data()) {
      const size_t size = std::min<size_t>(frame_.size, bytes.size());
      connection_.deliver(cut(size), bytes.data());
      bytes = bytes.subspan(size);
    } else {
      if (!gather(frame_.size)) return;
      if (!connection_.deliver(frame_, reinterpret_cast<const std::byte*>(partial_.data()))) reject_frame();
      partial_.clear();
      in_payload_ = false;
    }
  }
}

}  // namespace shoal
