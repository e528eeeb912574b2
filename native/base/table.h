// Look-ups by name in the constant tables. A row is a name, or a struct with a `name`.
#pragma once

#include <iterator>
#include <optional>
#include <string_view>

#include "base/error.h"

namespace shoal {

constexpr std::string_view row_name(const char* row) { return row; }
constexpr std::string_view row_name(const auto& row) { return row.name; }

std::optional<size_t> find_named(const auto& table, std::string_view name) {
  for (size_t index = 0; index < std::size(table); ++index) {
    if (row_name(table[index]) == name) return index;
  }
  return std::nullopt;
}

// Returns "choose from a, b, c", for the end of an error message.
std::string choose_from(const auto& table) {
  std::string names;
  for (const auto& row : table) names.append(names.empty() ? "choose from " : ", ").append(row_name(row));
  return names;
}

// Throws if there is no such row. `what` says what a row is, such as "link".
size_t index_named(const auto& table, std::string_view name, const char* what) {
  if (const std::optional<size_t> index = find_named(table, name)) return *index;
  throw Error(Fault::usage, "unknown ", what, " \"", name, "\"; ", choose_from(table));
}

}  // namespace shoal
