// A list of byte ranges within regions. It never changes, so it is checked once and can be used often.
#pragma once

#include "p2p/region.h"

namespace shoal::p2p {

using Regions = std::vector<std::shared_ptr<Region>>;
using Numbers = std::span<const int64_t>;

class Blocks {
 public:
  static constexpr size_t kMax = size_t{1} << 26;

  struct Block {
    uint64_t offset, size;
    uint32_t region;  // in regions()
  };

  explicit Blocks(std::shared_ptr<Region> whole);
  // `sizes` has one number for all, or one for each.
  Blocks(std::shared_ptr<Region> region, Numbers offsets, Numbers sizes);
  explicit Blocks(std::span<const Blocks* const> parts);
  Blocks take(Numbers indices) const;

  std::span<const Block> all() const { return blocks_; }
  const std::shared_ptr<const Regions>& regions() const { return regions_; }
  uint64_t bytes() const;

 private:
  friend class AddressMap;
  friend class StridedBlocks;
  explicit Blocks(std::shared_ptr<const Regions> regions) : regions_(std::move(regions)) {}

  std::shared_ptr<const Regions> regions_;
  std::vector<Block> blocks_;
};

// Runs of evenly spaced blocks. Its size in memory does not depend on their number.
class StridedBlocks {
 public:
  Blocks take(Numbers indices) const;

 private:
  friend class AddressMap;
  struct Run {
    Blocks::Block first;
    uint64_t stride;
    uint64_t start, end;  // the indices of its blocks
  };

  uint64_t count() const { return runs_.empty() ? 0 : runs_.back().end; }

  std::shared_ptr<const Regions> regions_;
  std::vector<Run> runs_;
};

// Finds the regions of raw addresses. Regions may overlap.
class AddressMap {
 public:
  // `owner` names the regions' agent in error messages.
  AddressMap(Regions regions, std::string owner);
  Blocks locate(Numbers addresses, Numbers sizes) const;
  // A run is four numbers: an address, a size, a stride and a count. The caller has checked the last two.
  StridedBlocks locate_strided(Numbers runs) const;

 private:
  // `index` is for the error message.
  Blocks::Block locate_one(uint64_t index, uint64_t address, int64_t size) const;

  std::shared_ptr<const Regions> regions_;  // by address
  std::vector<uint64_t> starts_;
  std::vector<uint32_t> furthest_;  // for each index, the region up to it that ends last
  std::string owner_;
};

}  // namespace shoal::p2p
