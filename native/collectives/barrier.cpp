// A barrier moves no data: the signature check that runs beside every collective already waits for all ranks.
#include "collectives/operations.h"

namespace shoal {

Task barrier(Context&, const Layout& layout, const Call&, Choice& choice) {
  if (layout.max_per_host > 1) choice.up = Algorithm::direct;
  if (layout.host_count() > 1) choice.out = Algorithm::recursive_doubling;
  return {};
}

}  // namespace shoal
