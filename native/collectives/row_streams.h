// Streams rows of equal size (the tokens of a dispatch or combine) to or from one peer, packed into messages.
// Only a few messages per peer are in flight, so memory is bounded, and a rank that receives many tokens
// slows its senders down.
#pragma once

#include <cstring>

#include "collectives/context.h"

namespace shoal {

// Callers split rows that are wider than this into ranges of columns (tiles), and use one stream for each.
constexpr size_t kMaxTileBytes = 32 * KiB;

class RowStream {
 public:
  static constexpr size_t kMessageBytes = 64 * KiB, kMaxInFlight = 4;

  // `rank` is the peer, `first` the caller's index of the first row, and `width` the bytes in a row.
  RowStream(Context& context, int rank, size_t first, size_t rows, size_t width)
      : context_(context),
        rank_(rank),
        first_(first),
        rows_(rows),
        width_(width),
        per_message_(kMessageBytes / width),
        messages_(ceil_div(rows, per_message_)) {}

 protected:
  size_t rows_in(size_t message) const { return std::min(per_message_, rows_ - message * per_message_); }

  Context& context_;
  const int rank_;
  const size_t first_, rows_, width_, per_message_, messages_;
  size_t posted_ = 0;
};

class RowSender : RowStream {
 public:
  using RowStream::RowStream;

  bool done() const {
    return posted_ == messages_ && std::ranges::all_of(sends_, &Message::ok, &PendingSend::message);
  }

  // Posts the next message if there is room, and returns whether it did. `fill(row, slot)` writes one row to
  // `slot.data`, with non-temporal stores if `slot.streaming` is set.
  bool send_filled(auto fill) {
    PendingSend* send = next();
    if (!send) return false;
    const size_t count = rows_in(posted_), size = count * width_, first = first_ + posted_++ * per_message_;
    const Slot slot = context_.borrow(rank_, size);
    if (!slot.data && send->storage.size() < size) send->storage = Buffer(size);
    std::byte* const data = slot.data ? slot.data : send->storage.data();
    for (size_t row = 0; row < count; ++row) fill(first + row, Slot{data + row * width_, slot.streaming});
    slot.data ? context_.commit(rank_, size) : context_.send(send->message, rank_, Bytes(data, size));
    return true;
  }

  // As send_filled(), but the link reads each row in place, at `address_of(row)`. Short rows are still
  // copied.
  bool send_in_place(auto address_of) {
    if (width_ < KiB)
      return send_filled([&](size_t row, Slot to) { std::memcpy(to.data, address_of(row), width_); });
    PendingSend* send = next();
    if (!send) return false;
    const size_t count = rows_in(posted_), first = first_ + posted_++ * per_message_;
    send->parts.clear();
    for (size_t row = first; row < first + count; ++row) send->parts.emplace_back(address_of(row), width_);
    context_.send(send->message, rank_, std::span<const Bytes>(send->parts));
    return true;
  }

 private:
  struct PendingSend {
    std::vector<Bytes> parts;
    Buffer storage;
    Message message;  // It is last, so that it is cancelled before its memory is freed.
  };

  PendingSend* next() const {
    if (posted_ == messages_) return nullptr;
    PendingSend& send = sends_[posted_ % kMaxInFlight];
    return send.message.ok() ? &send : nullptr;
  }

  Array<PendingSend> sends_{std::min(kMaxInFlight, messages_)};
};

class RowReceiver : RowStream {
 public:
  // The caller may need `window` rows at once before it consumes any.
  RowReceiver(Context& context, int rank, size_t first, size_t rows, size_t width, size_t window = 1)
      : RowStream(context, rank, first, rows, width),
        ring_(std::min(kMaxInFlight + window / per_message_, messages_)) {}

  size_t next() const { return first_ + consumed_; }
  bool done() const { return consumed_ == rows_; }

  // Posts receives, and returns whether it did. Call it before `find`, since it also notes what has arrived.
  bool poll() {
    const size_t before = posted_;
    for (; posted_ < std::min(messages_, released_ + ring_.size()); ++posted_)
      context_.receive_loan(message(posted_), rank_, rows_in(posted_) * width_);
    while (arrived_ < posted_ && message(arrived_).ok()) ++arrived_;
    return posted_ > before;
  }

  // Returns null if the row has not arrived. A row may move at any send, poll() or co_await, so call this
  // again afterwards.
  const std::byte* find(size_t row) const {
    const size_t index = (row - first_) / per_message_;
    if (index >= arrived_ || row - first_ >= rows_) return nullptr;
    return message(index).loan->data + (row - first_) % per_message_ * width_;
  }

  // Moves on to the next row, and frees the messages that are used up.
  void consume() {
    ++consumed_;
    for (; released_ < (done() ? messages_ : consumed_ / per_message_); ++released_)
      message(released_).loan.reset();
  }

 private:
  Message& message(size_t index) const { return ring_[index % ring_.size()]; }

  Array<Message> ring_;
  size_t arrived_ = 0, released_ = 0, consumed_ = 0;
};

// Returns the prefix sums of the counts, from 0 to the total.
inline std::vector<size_t> offsets_of(std::span<const int64_t> counts) {
  std::vector<size_t> starts{0};
  for (int64_t count : counts) starts.push_back(starts.back() + count);
  return starts;
}

}  // namespace shoal
