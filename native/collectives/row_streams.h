// Rows of one size on their way to or from one rank. Only a few messages are under way at once, so memory is
// bounded and a rank that gets too much holds up its senders.
#pragma once

#include <cstring>

#include "collectives/context.h"

namespace shoal {

// Wider rows are moved in several passes, a strip of this width in each.
constexpr size_t kWidestStrip = 32 * KiB;

class RowStream {
 public:
  static constexpr size_t kMessage = 64 * KiB, kDepth = 4;

  // `first` is where the stream's rows begin in the caller's numbering.
  RowStream(Context& context, int rank, size_t first, size_t rows, size_t width)
      : context_(context),
        rank_(rank),
        first_(first),
        rows_(rows),
        width_(width),
        per_message_(kMessage / width),
        messages_(ceil_div(rows, per_message_)) {}

 protected:
  size_t rows_in(size_t message) const { return std::min(per_message_, rows_ - message * per_message_); }

  Context& context_;
  const int rank_;
  const size_t first_, rows_, width_, per_message_, messages_;
  size_t posted_ = 0;
};

class RowsOut : RowStream {
 public:
  using RowStream::RowStream;

  bool done() const {
    return posted_ == messages_ && std::ranges::all_of(parcels_, &Message::ok, &Parcel::message);
  }

  // These post the next message if there is room for it. `fill(row, slot)` writes one row.
  template <class Fill>
  bool build(Fill fill) {
    Parcel* parcel = next();
    if (!parcel) return false;
    const size_t count = rows_in(posted_), size = count * width_, first = first_ + posted_++ * per_message_;
    const Slot lent = context_.borrow(rank_, size);
    if (!lent.data && parcel->storage.size() < size) parcel->storage = Buffer(size);
    std::byte* const data = lent.data ? lent.data : parcel->storage.data();
    for (size_t row = 0; row < count; ++row) fill(first + row, Slot{data + row * width_, lent.streaming});
    lent.data ? context_.commit(rank_, size) : context_.send(parcel->message, rank_, Bytes(data, size));
    return true;
  }

  // The link reads each row at `address_of(row)`.
  template <class AddressOf>
  bool gather(AddressOf address_of) {
    if (width_ < KiB)
      return build([&](size_t row, Slot to) { std::memcpy(to.data, address_of(row), width_); });
    Parcel* parcel = next();
    if (!parcel) return false;
    const size_t count = rows_in(posted_), first = first_ + posted_++ * per_message_;
    parcel->parts.clear();
    for (size_t row = first; row < first + count; ++row) parcel->parts.emplace_back(address_of(row), width_);
    context_.send(parcel->message, rank_, std::span<const Bytes>(parcel->parts));
    return true;
  }

 private:
  struct Parcel {
    std::vector<Bytes> parts;
    Buffer storage;
    Message message;  // last, so that it is cancelled before its memory goes
  };

  Parcel* next() const {
    if (posted_ == messages_) return nullptr;
    Parcel& parcel = parcels_[posted_ % kDepth];
    return parcel.message.ok() ? &parcel : nullptr;
  }

  Array<Parcel> parcels_{std::min(kDepth, messages_)};
};

class RowsIn : RowStream {
 public:
  // The caller may need `together` rows at once.
  RowsIn(Context& context, int rank, size_t first, size_t rows, size_t width, size_t together = 1)
      : RowStream(context, rank, first, rows, width),
        ring_(std::min(kDepth + together / per_message_, messages_)) {}

  size_t next() const { return first_ + taken_; }
  bool done() const { return taken_ == rows_; }

  // Posts receives, and says whether it did. Call it before the others.
  bool listen() {
    const size_t before = posted_;
    for (; posted_ < std::min(messages_, released_ + ring_.size()); ++posted_)
      context_.receive_loan(message(posted_), rank_, rows_in(posted_) * width_);
    while (arrived_ < posted_ && message(arrived_).ok()) ++arrived_;
    return posted_ > before;
  }

  // Null for a row that has not come. The address holds until the link is next used.
  const std::byte* find(size_t row) const {
    const size_t index = (row - first_) / per_message_;
    if (index >= arrived_ || row - first_ >= rows_) return nullptr;
    return message(index).loan->data + (row - first_) % per_message_ * width_;
  }

  void take(size_t rows) {
    taken_ += rows;
    for (; released_ < (done() ? messages_ : taken_ / per_message_); ++released_)
      message(released_).loan.reset();
  }

 private:
  Message& message(size_t index) const { return ring_[index % ring_.size()]; }

  Array<Message> ring_;
  size_t arrived_ = 0, released_ = 0, taken_ = 0;
};

// Where each rank's share begins, and the last one ends.
inline std::vector<size_t> starts_of(std::span<const int64_t> counts) {
  std::vector<size_t> starts{0};
  for (int64_t count : counts) starts.push_back(starts.back() + count);
  return starts;
}

}  // namespace shoal
