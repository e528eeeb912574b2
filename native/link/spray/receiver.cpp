#include "link/spray/receiver.h"

namespace shoal::spray {
namespace {

// Acks take different paths, so each repeats some receipts in case the one before is lost or slow.
constexpr size_t kRepeated = 12;
constexpr size_t kMaxArrivals = 4096;

Frame frame_of(const Header& header) {
  return {static_cast<FrameKind>(header.kind), header.size, header.channel};
}

}  // namespace

uint64_t Receiver::place(const Data& data) {
  const Header& header = data.header;
  const int32_t index = ahead(header.chunk, delivered_);
  if (index < 0) return ~0ull;  // The chunk has been delivered already.
  if (index >= static_cast<int32_t>(kMaxChunksAhead)) return 0;
  while (chunks_.size() <= static_cast<size_t>(index)) chunks_.emplace_back();
  Chunk& chunk = chunks_[index];
  if (chunk.header.unit == 0) {
    chunk.header = header;
    if (frame_of(header).carries_data()) {
      chunk.data = session_.destination_at(header.channel, header.message, header.offset, header.size);
    }
    chunk.is_placed = chunk.data;
    if (!chunk.is_placed) chunk.data = (chunk.own = Buffer(header.size)).data();
  }
  if (header.size != chunk.header.size || header.unit != chunk.header.unit) return 0;
  const uint64_t segment = 1ull << header.segment;
  if (!(chunk.segments & segment) && !data.payload.empty()) {
    std::memcpy(chunk.data + header.segment * header.unit, data.payload.data(), data.payload.size());
  }
  return chunk.segments |= segment;
}

void Receiver::on_data(const Data& data, Time arrival) {
  const uint64_t segments = data.header.type == PacketType::probe ? 1 : place(data);
  if (!segments || !(data.header.flags & kLastPacket) || arrivals_.size() == kMaxArrivals) return;
  arrivals_.push_back({data.header.transmission, segments, arrival});
  ++unsent_;
  scheduler_.on_transmission(account_, data.header, arrival);
}

bool Receiver::deliver() {
  const uint32_t before = delivered_;
  while (!chunks_.empty()) {
    const Chunk& chunk = chunks_.front();
    const Header& header = chunk.header;
    if (header.unit == 0 || chunk.segments != all_segments(header.size, header.unit)) break;
    if (chunk.is_placed ? session_.destination(header.channel).data() != chunk.data
                        : !session_.deliver(frame_of(header), chunk.data)) {
      reject_frame();
    }
    if (chunk.is_placed) session_.on_placed(frame_of(header));
    chunks_.pop_front();
    ++delivered_;
    account_.needs_ack = true;
  }
  return delivered_ != before;
}

void Receiver::detach(uint64_t channel) {
  for (Chunk& chunk : chunks_) {
    if (!chunk.is_placed || chunk.header.channel != channel) continue;
    chunk.own = copy_of({chunk.data, chunk.header.size});
    chunk.data = chunk.own.data();
    chunk.is_placed = false;
  }
}

Ack Receiver::take_ack(Time now) {
  Ack ack;
  ack.delivered = delivered_;
  ack.granted = account_.granted;
  ack.count = std::min(arrivals_.size(), Ack::kMaxReceipts);
  for (size_t index = 0; index < ack.count; ++index) {
    const Arrival& arrival = arrivals_[index];
    const auto held = std::clamp<int64_t>((now - arrival.time) / 1us, 0, UINT32_MAX);
    ack.receipts[index] = {arrival.transmission, static_cast<uint32_t>(held), arrival.segments};
  }
  unsent_ = arrivals_.size() - ack.count;
  while (arrivals_.size() > unsent_ + kRepeated) arrivals_.pop_front();
  account_.needs_ack = false;
  return ack;
}

}  // namespace shoal::spray
