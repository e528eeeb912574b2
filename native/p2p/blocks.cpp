#include "p2p/blocks.h"

#include <charconv>

namespace shoal::p2p {
namespace {

void check_count(size_t count) {
  if (count <= Blocks::kMax) return;
  throw Error(Fault::usage, "a list is limited to ", Blocks::kMax, " blocks, not ", count);
}

void check_counts(Numbers places, Numbers sizes) {
  check_count(places.size());
  if (sizes.size() == 1 || sizes.size() == places.size()) return;
  throw Error(Fault::usage, "there are ", places.size(), " blocks but ", sizes.size(), " lengths");
}

// Negative indices do not count from the end, because -1 in a block table means "none".
void check_index(int64_t index, uint64_t count) {
  if (static_cast<uint64_t>(index) >= count)
    throw Error(Fault::usage, "index ", index, " is out of bounds: the list has ", count, " blocks");
}

std::string hexadecimal(uint64_t number) {
  char digits[16];
  return "0x" + std::string(digits, std::to_chars(digits, std::end(digits), number, 16).ptr);
}

}  // namespace

Blocks::Blocks(std::shared_ptr<Region> whole)
    : regions_(std::make_shared<Regions>(1, whole)), blocks_{{0, whole->size, 0}} {}

Blocks::Blocks(std::shared_ptr<Region> region, Numbers offsets, Numbers sizes)
    : regions_(std::make_shared<Regions>(1, region)) {
  check_counts(offsets, sizes);
  blocks_.reserve(offsets.size());
  for (size_t index = 0; index < offsets.size(); ++index) {
    const int64_t offset = offsets[index], size = sizes[sizes.size() == 1 ? 0 : index];
    if (!fits(offset, size, region->size)) {
      throw Error(Fault::usage, "block ", index, " (", size, " bytes at offset ", offset,
                  ") is out of bounds: ", region->label(), " has ", region->size, " bytes");
    }
    blocks_.push_back({uint64_t(offset), uint64_t(size), 0});
  }
}

Blocks::Blocks(std::span<const Blocks* const> parts) {
  size_t count = 0;
  for (const Blocks* part : parts) count += part->blocks_.size();
  check_count(count);
  blocks_.reserve(count);
  auto regions = std::make_shared<Regions>();
  std::unordered_map<const Regions*, uint32_t> firsts;
  for (const Blocks* part : parts) {
    const auto [first, is_new] = firsts.try_emplace(part->regions_.get(), regions->size());
    if (is_new) regions->insert(regions->end(), part->regions_->begin(), part->regions_->end());
    for (const Block& block : part->blocks_)
      blocks_.push_back({block.offset, block.size, block.region + first->second});
  }
  regions_ = std::move(regions);
}

Blocks Blocks::take(Numbers indices) const {
  check_count(indices.size());
  Blocks taken(regions_);
  taken.blocks_.reserve(indices.size());
  for (const int64_t index : indices) {
    check_index(index, blocks_.size());
    taken.blocks_.push_back(blocks_[index]);
  }
  return taken;
}

uint64_t Blocks::bytes() const {
  uint64_t total = 0;
  for (const Block& block : blocks_) total += block.size;
  return total;
}

Blocks StridedBlocks::take(Numbers indices) const {
  check_count(indices.size());
  Blocks taken(regions_);
  taken.blocks_.reserve(indices.size());
  auto run = runs_.begin();
  for (const uint64_t index : indices) {
    check_index(index, count());
    if (index < run->start || index >= run->end) run = std::ranges::upper_bound(runs_, index, {}, &Run::end);
    taken.blocks_.emplace_back(run->first).offset += (index - run->start) * run->stride;
  }
  return taken;
}

AddressMap::AddressMap(Regions regions, std::string owner) : owner_(std::move(owner)) {
  std::ranges::stable_sort(regions, {}, &Region::address);
  const auto reach = [&](size_t index) {
    return std::pair(regions[index]->address + regions[index]->size, regions[index]->writers);
  };
  for (uint32_t index = 0; index < regions.size(); ++index) {
    starts_.push_back(regions[index]->address);
    furthest_.push_back(index > 0 && reach(furthest_.back()) > reach(index) ? furthest_.back() : index);
  }
  regions_ = std::make_shared<Regions>(std::move(regions));
}

Blocks::Block AddressMap::locate_one(uint64_t index, uint64_t address, int64_t size) const {
  const size_t count = std::ranges::upper_bound(starts_, address) - starts_.begin();
  const auto holds = [&](size_t at) { return fits(address - starts_[at], size, (*regions_)[at]->size); };
  if (count == 0 || !holds(furthest_[count - 1])) {
    throw Error(Fault::usage, "block ", index, " (", size, " bytes at ", hexadecimal(address),
                ") is out of bounds: it lies in no single region of ", owner_);
  }
  // Of two nested regions the inner one is preferred, unless it grants fewer rights.
  const uint32_t near = count - 1, far = furthest_[near];
  const uint32_t region = holds(near) && (*regions_)[near]->writers >= (*regions_)[far]->writers ? near : far;
  return {address - starts_[region], uint64_t(size), region};
}

Blocks AddressMap::locate(Numbers addresses, Numbers sizes) const {
  check_counts(addresses, sizes);
  Blocks found(regions_);
  found.blocks_.reserve(addresses.size());
  for (size_t index = 0; index < addresses.size(); ++index)
    found.blocks_.push_back(locate_one(index, addresses[index], sizes[sizes.size() == 1 ? 0 : index]));
  return found;
}

StridedBlocks AddressMap::locate_strided(Numbers runs) const {
  StridedBlocks found;
  found.regions_ = regions_;
  for (; runs.size() >= 4; runs = runs.subspan(4)) {
    uint64_t address = runs[0];
    // A run that goes on in another region is split there.
    for (uint64_t stride = runs[2], left = runs[3]; left > 0;) {
      const Blocks::Block first = locate_one(found.count(), address, runs[1]);
      const uint64_t room = (*regions_)[first.region]->size - first.offset - first.size;
      const uint64_t count = stride == 0 ? left : std::min(left, room / stride + 1);
      found.runs_.push_back({first, stride, found.count(), found.count() + count});
      address += count * stride;
      left -= count;
    }
  }
  return found;
}

}  // namespace shoal::p2p
