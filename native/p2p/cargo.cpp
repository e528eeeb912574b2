#include "p2p/cargo.h"

namespace shoal::p2p {

Cargo::~Cargo() {
  stop();
  if (stage_ && !stage_->is_busy) desk_.commons.stager.give_back(stage_->buffer);
}

void Cargo::add(const Region& region, uint64_t offset, uint64_t size) {
  size_ += size;
  if (region.device != kHost) {
    if (!stage_) (stage_ = std::make_shared<Stage>())->bell = desk_.bell;
    return stage_->ranges.push_back({region.key, offset, size});
  }
  if (parts_.empty() || parts_.back().data() + parts_.back().size() != region.at(offset)) {
    return parts_.push_back({region.at(offset), size});
  }
  parts_.back() = {parts_.back().data(), parts_.back().size() + size};
}

void Cargo::prepare(bool is_outgoing) {
  if (stage_) desk_.commons.stager.order(stage_, is_outgoing ? Stage::Task::fetch : Stage::Task::allocate);
}

std::span<const Bytes> Cargo::parts() {
  if (stage_) parts_ = {{stage_->buffer, size_}};
  return parts_;
}

void Cargo::pack(std::string& note) {
  for (Bytes part : parts()) note.append(reinterpret_cast<const char*>(part.data()), part.size());
}

void Cargo::unpack(std::string_view data) {
  if (data.size() != size_) reject_note();
  for (Bytes part : parts()) std::memcpy(part.data(), take_bytes(data, part.size()).data(), part.size());
}

void Cargo::post(const Line& line, uint64_t channel, bool is_outgoing) {
  link_ = &line.link;
  channel_ = &link_->open(*line.peer, channel);
  transfer_.use(parts());
  is_outgoing ? link_->send(*channel_, transfer_) : link_->receive(*channel_, transfer_);
}

Status Cargo::status() const {
  return transfer_.status == Status::done && transfer_.size != size_ ? Status::truncated : transfer_.status;
}

void Cargo::stop() {
  if (!channel_) return;
  link_->cancel(transfer_);
  link_->close(*std::exchange(channel_, nullptr));
}

void Cargo::store() {
  stop();
  if (stage_) desk_.commons.stager.order(stage_, Stage::Task::store);
}

}  // namespace shoal::p2p
