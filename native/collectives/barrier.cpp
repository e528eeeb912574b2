// A barrier moves no data: the signature check that runs beside every collective already waits for all ranks.
#include "collectives/operations.h"

namespace shoal {

Task barrier(Context&, const Topology& topology, const Call&, Choice& choice) {
  if (topology.max_per_host > 1) choice.scale_up = Algorithm::direct;
  if (topology.host_count() > 1) choice.scale_out = Algorithm::recursive_doubling;
  return {};
}

}  // namespace shoal
