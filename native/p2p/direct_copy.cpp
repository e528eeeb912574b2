#include "p2p/direct_copy.h"

namespace shoal::p2p {

bool DirectCopy::is_possible(const Connection& connection, const Job& job, const Chunk& chunk) {
  const Piece& first = chunk.pieces.front();
  if (first.local->gpu && first.remote->device != kHost && connection.link.name == "shm")
    return chunk.is_mapped || first.remote->refused_on != &first.local->gpu->device;
  return first.local->device == kHost && first.remote->device == kHost &&
         (job.remote->memory || connection.link.one_sided());
}

DirectCopy::~DirectCopy() {
  on_gpu_.reset();
  for (Transfer& transfer : transfers_) connection_.link.cancel(transfer);
  for (Leases::Lease* lease : used_) --lease->users;
}

bool DirectCopy::start() {
  using enum Leases::Lease::State;
  Array<Leases::Lease*> leases(chunk_.pieces.size());
  bool waits = false;
  for (size_t index = 0; index < leases.size(); ++index) {
    const Piece& piece = chunk_.pieces[index];
    const bool is_same = index > 0 && chunk_.pieces[index - 1].remote == piece.remote;
    const Leases::Lease& lease =
        *(leases[index] = is_same ? leases[index - 1] : &leases_.find(piece.remote->key));
    waits |= lease.state == asked;
    if (lease.state == asked) continue;
    const Refusal refusal = lease.state != held || lease.grant.is_on_device != (piece.remote->device != kHost)
                                ? Refusal::stale
                                : check_access(piece.remote_offset, piece.size, lease.grant.size,
                                               lease.grant.is_writable, job_.is_write);
    if (refusal != Refusal::none)
      return job_.fail(Error(Fault::mismatch, explain(refusal, *piece.remote))), true;
  }
  if (waits) return false;
  const Gpu* gpu = chunk_.pieces.front().local->gpu.get();
  if (!gpu && job_.remote->memory) return copy(leases.span()), true;
  used_ = std::move(leases);
  for (Leases::Lease* lease : used_) ++lease->users;
  gpu ? copy_on_gpu(*gpu) : post();
  return true;
}

void DirectCopy::copy(std::span<Leases::Lease* const> leases) {
  const Array<iovec> local(leases.size()), remote(leases.size());
  size_t locals = 0, remotes = 0;
  const auto append = [](const Array<iovec>& parts, size_t& count, uint64_t address, size_t size) {
    const bool touches =
        count > 0 &&
        reinterpret_cast<uint64_t>(parts[count - 1].iov_base) + parts[count - 1].iov_len == address;
    touches ? void(parts[count - 1].iov_len += size)
            : void(parts[count++] = {reinterpret_cast<void*>(address), size});
  };
  for (size_t index = 0; index < leases.size(); ++index) {
    const Piece& piece = chunk_.pieces[index];
    append(local, locals, piece.local->address + piece.local_offset, piece.size);
    append(remote, remotes, leases[index]->grant.address + piece.remote_offset, piece.size);
  }
  const int error =
      job_.remote->memory->copy(job_.is_write, local.span().first(locals), remote.span().first(remotes));
  if (error == ESRCH) return job_.fail(lost(*job_.remote, peer_exited()));
  if (error == 0) return;
  const char* advice = error == EFAULT ? "; registered memory was freed, or cannot be written" : "";
  job_.fail(Error(Fault::system, "could not copy ", job_.is_write ? "to " : "from ", job_.remote->label, ": ",
                  errno_text(error), advice));
}

void DirectCopy::post() {
  OneSided& link = *connection_.link.one_sided();
  transfers_ = Array<Transfer>(used_.size());
  for (size_t index = 0; index < used_.size(); ++index) {
    const Piece& piece = chunk_.pieces[index];
    Transfer& transfer = transfers_[index];
    OneSided::Target target = used_[index]->grant.start;
    target.position += piece.remote_offset;
    transfer.use(Bytes(piece.local->at(piece.local_offset), piece.size));
    transfer.registration = piece.local->registration;
    link.access(job_.is_write, *connection_.peer, target, transfer);
  }
}

void DirectCopy::copy_on_gpu(const Gpu& gpu) {
  std::vector<DeviceCopy::Block> blocks;
  blocks.reserve(used_.size());
  device::Address base = 0;
  for (size_t index = 0; index < used_.size(); ++index) {
    const Piece& piece = chunk_.pieces[index];
    if (index == 0 || chunk_.pieces[index - 1].remote != piece.remote) {
      auto& mappings = used_[index]->mappings;
      try {
        if (!mappings.contains(&gpu.device))
          mappings.emplace(&gpu.device, device::Memory::open(gpu.device, used_[index]->grant.exported));
      } catch (const Error& error) {
        piece.remote->mapped_on = nullptr;
        piece.remote->refused_on = &gpu.device;
        is_refused_ = chunk_.size <= Job::kMaxChunkSize && used_.size() <= CrossMemory::kMaxParts;
        return is_refused_ ? void() : job_.fail(error);
      }
      piece.remote->mapped_on = &gpu.device;
      base = mappings.at(&gpu.device).address;
    }
    const device::Address here = piece.local->address + piece.local_offset,
                          there = base + piece.remote_offset;
    blocks.push_back({job_.is_write ? there : here, job_.is_write ? here : there, piece.size});
  }
  on_gpu_.emplace(queues_, gpu).start(blocks);
}

bool DirectCopy::is_busy() {
  if (on_gpu_) return on_gpu_->is_busy();
  // The search starts at the back, because the last transfer usually ends last.
  return std::any_of(std::reverse_iterator(transfers_.end()), std::reverse_iterator(transfers_.begin()),
                     [](const Transfer& transfer) { return transfer.status == Status::pending; });
}

void DirectCopy::finish() {
  if (on_gpu_ && !on_gpu_->failure().empty()) {
    job_.fail(Error(Fault::system, explain(Refusal::copy_failed, *chunk_.pieces[0].remote), ": ",
                    on_gpu_->failure()));
  }
  // A mapping outlives its owner's process, but what is read from it then counts for nothing.
  const bool was_orphaned = on_gpu_ && connection_.peer->loss;
  if (was_orphaned ||
      std::ranges::any_of(transfers_, [](const Transfer& one) { return one.status != Status::done; }))
    job_.fail(lost(*job_.remote, connection_.peer->loss.value_or(peer_exited())));
}

}  // namespace shoal::p2p
