#pragma once

#include <optional>

#include "collectives/call.h"
#include "collectives/context.h"
#include "collectives/layout.h"

namespace shoal {

// What another rank does that does not fit this one's call.
struct Dispute {
  int rank;
  Signature theirs;
  std::optional<uint64_t> bytes_sent;  // set if the signatures agree, but not the split between the two
};

// Ends without a dispute only if every rank has made the same call. A rank that knows that others are in
// dispute may also never end: their error ends it.
Task agree(Context& context, const Layout& layout, const Call& call, std::optional<Dispute>& dispute);

}  // namespace shoal
