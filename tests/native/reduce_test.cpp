#include "reduce/reduce.h"

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "endpoint.h"

namespace shoal {
namespace {

Data reduced(const Reducer& reducer, const std::vector<Data>& inputs, FusedCopy carry = {}) {
  std::vector<const std::byte*> sources;
  for (const Data& input : inputs) sources.push_back(input.data());
  Data result(inputs[0].size());
  reducer(result.data(), sources.data(), sources.size(), result.size(), carry);
  return result;
}

template <class T>
Data data_of(const std::vector<T>& values) {
  const ConstBytes bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

// Random bits hold NaNs, infinities and denormals. The digest ties in other architectures too.
TEST(Reduce, GivesTheSameBitsAtEverySimdLevel) {
  for (const SimdLevel& level : supported_simd_levels()) {
    uint64_t digest = 0;
    for (size_t dtype = 0; dtype < std::size(kDtypes); ++dtype) {
      for (size_t how = 0; how < std::size(kReductionNames); ++how) {
        if (!level.find(Dtype(dtype), Reduction(how))) continue;
        for (auto [ranks, count] : {std::pair{1, 5}, {2, 1}, {2, 3001}, {3, 63}, {5, 3001}}) {
          std::vector<Data> inputs;
          for (int rank = 0; rank < ranks; ++rank)
            inputs.push_back(random_bytes(count * kDtypes[dtype].size, rank));
          const Data result = reduced(Reducer(Dtype(dtype), Reduction(how), ranks, level), inputs);
          ASSERT_TRUE(result == reduced(Reducer(Dtype(dtype), Reduction(how), ranks, baseline_level), inputs))
              << level.name << " " << kDtypes[dtype].name << " " << kReductionNames[how] << " " << ranks;
          for (std::byte value : result) digest = mix(digest, static_cast<uint64_t>(value));
        }
      }
    }
    EXPECT_EQ(digest, 4294342329355043226u) << level.name;
  }
}

TEST(Reduce, AddsEveryHalfValueAsTheBaselineDoes) {
  std::vector<uint16_t> all(65536), others(65536);
  std::iota(all.begin(), all.end(), 0);
  for (const SimdLevel& level : supported_simd_levels()) {
    for (Dtype dtype : {Dtype::float16, Dtype::bfloat16}) {
      for (uint16_t other : {0x0000, 0x0001, 0x83ff, 0x3c01, 0x7bff, 0xfc00}) {
        std::ranges::fill(others, other);
        const std::vector inputs{data_of(all), data_of(others)};
        EXPECT_TRUE(reduced(Reducer(dtype, Reduction::avg, 2, level), inputs) ==
                    reduced(Reducer(dtype, Reduction::avg, 2, baseline_level), inputs));
      }
    }
  }
}

TEST(Reduce, RoundsHalfTypesOnce) {
  // 256 + 1 + 1 stays 256 if each step is rounded to bfloat16.
  const std::vector inputs{data_of<uint16_t>({0x4380}), data_of<uint16_t>({0x3f80}),
                           data_of<uint16_t>({0x3f80})};
  EXPECT_TRUE(reduced(Reducer(Dtype::bfloat16, Reduction::sum, 3), inputs) == data_of<uint16_t>({0x4381}));
}

TEST(Reduce, PassesOnOneCanonicalNan) {
  const std::vector inputs{data_of<uint32_t>({0xffc12345, 0x3f800000}),
                           data_of<uint32_t>({0x3f800000, 0x7f800001})};
  for (Reduction how : {Reduction::sum, Reduction::product, Reduction::min, Reduction::max}) {
    EXPECT_TRUE(reduced(Reducer(Dtype::float32, how, 2), inputs) ==
                data_of<uint32_t>({0x7fc00000, 0x7fc00000}));
  }
}

TEST(Reduce, AveragesNarrowIntegersOverManyRanks) {
  const std::vector inputs{data_of<int8_t>({100, -100}), data_of<int8_t>({0, 0})};
  EXPECT_TRUE(reduced(Reducer(Dtype::int8, Reduction::avg, 256), inputs) == data_of<int8_t>({0, 0}));
  EXPECT_TRUE(reduced(Reducer(Dtype::int8, Reduction::avg, 3), inputs) == data_of<int8_t>({33, -33}));
}

TEST(Reduce, RefusesWhatHasNoMeaning) {
  EXPECT_THROW(Reducer(Dtype::float32, Reduction::bxor, 2), Error);
  EXPECT_THROW(Reducer(Dtype::complex64, Reduction::max, 2), Error);
  EXPECT_THROW(Reducer(Dtype::float8_e5m2fnuz, Reduction::sum, 2), Error);
}

TEST(Reduce, CarriesACopyAlong) {
  for (const SimdLevel& level : supported_simd_levels()) {
    for (size_t ranks : {2, 3, 4}) {
      for (bool streaming : {false, true}) {
        const Reducer reducer(Dtype::int32, ranks == 4 ? Reduction::max : Reduction::sum, ranks, level);
        const std::vector inputs(ranks, random_bytes(10'004, 1));
        const Data copied = random_bytes(10'004, 2);
        const Buffer copy(copied.size());
        EXPECT_TRUE(reduced(reducer, inputs, {copy.data(), copied.data(), streaming}) ==
                    reduced(reducer, inputs));
        EXPECT_TRUE(std::ranges::equal(copy, copied));
      }
    }
  }
}

TEST(StreamCopy, TakesAnyAlignmentAndSize) {
  const Data from = random_bytes(1000, 1);
  for (const SimdLevel& level : supported_simd_levels()) {
    for (size_t offset = 0; offset < 70; ++offset) {
      for (size_t size : {0, 1, 63, 64, 65, 900}) {
        Data to(1000), expected(1000);
        level.stream_copy(to.data() + offset, from.data() + 3, size);
        std::copy_n(from.data() + 3, size, expected.data() + offset);
        ASSERT_TRUE(to == expected);
      }
    }
  }
}

// A wide row is written at one level and read at another, as between ranks whose CPUs differ.
TEST(RowSums, GiveTheSameBitsAtEverySimdLevelAlsoThroughWideRows) {
  for (Dtype dtype : {Dtype::bfloat16, Dtype::float16, Dtype::float32}) {
    for (size_t size : {4, 64, 252, 1000}) {
      std::vector<Data> rows(3, Data(size));
      for (size_t at = 0; at < 3 * size; ++at) rows[at / size][at % size] = std::byte(mix(size, at));
      const Term terms[] = {{rows[0].data(), 0.3f}, {rows[1].data()}, {rows[2].data(), -2}};
      Data expected(size), result(size), wide(wide_size(size));
      sum_rows({dtype, expected.data(), false, false, terms, 3, size}, baseline_level);
      for (const SimdLevel& writer : supported_simd_levels()) {
        for (const SimdLevel& reader : supported_simd_levels()) {
          sum_rows({dtype, wide.data(), true, false, terms, 2, size}, writer);
          const Term rest[] = {{wide.data(), 1, true}, terms[2]};
          sum_rows({dtype, result.data(), false, true, rest, 2, size}, reader);
          EXPECT_TRUE(result == expected) << info(dtype).name << size << writer.name << reader.name;
        }
      }
    }
  }
}

}  // namespace
}  // namespace shoal
