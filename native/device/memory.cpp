#include "device/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "base/bytes.h"
#include "base/secret.h"
#include "device/stream.h"

namespace shoal::device {
namespace {

// The driver may put smaller allocations into one page, and exports whole pages.
constexpr size_t kDevicePage = 2 * MiB;

// The other processes' allocations that are open. A process can open each only once on a device.
struct Imports {
  struct Entry {
    Address base = 0;
    size_t users = 0;
  };

  const uint64_t process = random_secret()[0];
  std::mutex mutex;
  std::map<std::tuple<const Device*, uint64_t, uint64_t>, Entry> open;
};

std::shared_ptr<void> on_release(auto release) {
  return {nullptr, [release](void*) { release(); }};
}

uint64_t inode_of(const Descriptor& file) {
  struct stat status{};
  fstat(file.number(), &status);
  return status.st_ino;
}

// Maps and pins a file, or anonymous memory if `file` is empty.
Memory map_and_pin(const Device& device, size_t size, std::shared_ptr<Descriptor> file) {
  void* host = mmap(nullptr, size, PROT_READ | PROT_WRITE, file ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS,
                    file ? file->number() : -1, 0);
  if (host == MAP_FAILED) throw_errno("allocate host memory for a GPU");
  madvise(host, size, MADV_DONTFORK);
  const std::shared_ptr<void> mapping = on_release([host, size, file] { munmap(host, size); });
  device.call_or_throw(concat("pin ", size, " bytes"), &Driver::pin, host, size, kPortable | kMapped);
  Memory memory{.host = static_cast<std::byte*>(host),
                .owner = on_release([&device, host, mapping] { device.release(&Driver::unpin, host); })};
  device.call_or_throw("map host memory", &Driver::pinned_address, &memory.address, host, 0);
  return memory;
}

Memory open_host_memory(const Device& device, const Export& exported) {
  const std::string path = concat("/proc/", exported.pid, "/fd/", exported.descriptor);
  struct stat status{};
  // In another pid namespace the path names some other file, which must not even be opened.
  const bool is_same = stat(path.c_str(), &status) == 0 && status.st_ino == exported.id;
  auto file =
      std::make_shared<Descriptor>([&] { return is_same ? open(path.c_str(), O_RDWR | O_CLOEXEC) : -1; });
  if (!*file) throw Error(Fault::system, "could not open the host memory of pid ", exported.pid);
  return map_and_pin(device, exported.size, file);
}

Memory open_device_memory(const Device& device, const Export& exported) {
  Imports& imports = one_per_process<Imports>();
  if (exported.process == imports.process && exported.ordinal == device.ordinal) return {exported.address};
  const std::tuple key(&device, exported.process, exported.id);
  std::lock_guard lock(imports.mutex);
  if (!imports.open.contains(key)) {
    Address base;
    device.call_or_throw("map another process's memory", &Driver::open_memory, &base, exported.handle,
                         kEnablePeerAccess);
    imports.open[key].base = base;
  }
  Imports::Entry& entry = imports.open[key];
  ++entry.users;
  return {.address = entry.base + exported.offset, .owner = on_release([&device, &imports, &entry, key] {
                                                     std::lock_guard lock(imports.mutex);
                                                     if (--entry.users > 0) return;
                                                     device.release(&Driver::close_memory, entry.base);
                                                     imports.open.erase(key);
                                                   })};
}

}  // namespace

Memory Memory::arena(const Device& device, size_t size) {
  size = round_up(size, kDevicePage);
  const std::string attempt = concat("allocate ", size / MiB, " MiB");
  Address address;
  device.driver.allocate
      ? device.call_or_throw(attempt, &Driver::allocate, &address, size)
      : device.call_or_throw(attempt, &Driver::allocate_with_flags, &address, size, kHipUncached);
  const Memory memory{.address = address,
                      .exported = export_memory(device, address, size),
                      .owner = on_release([&device, address] { device.release(&Driver::free, address); })};
  const OwnStream stream(device);
  stream.fill_with_zeros(address, size);
  stream.synchronize();
  return memory;
}

Memory Memory::host_arena(const Device& device, size_t size) {
  auto file = std::make_shared<Descriptor>("create shared memory",
                                           [] { return memfd_create("shoal-arena", MFD_CLOEXEC); });
  if (ftruncate(file->number(), size) != 0) throw_errno("create shared memory");
  Memory memory = map_and_pin(device, size, file);
  memory.exported = {.kind = Export::Kind::host,
                     .id = inode_of(*file),
                     .pid = getpid(),
                     .descriptor = file->number(),
                     .size = size};
  return memory;
}

Memory Memory::pinned(const Device& device, size_t size) { return map_and_pin(device, size, nullptr); }

Memory Memory::open(const Device& device, const Export& exported) {
  if (exported.kind == Export::Kind::none) throw Error(Fault::system, "the driver cannot share that memory");
  return (exported.kind == Export::Kind::host ? open_host_memory : open_device_memory)(device, exported);
}

Export export_memory(const Device& device, Address address, size_t size) {
  Export exported{.kind = Export::Kind::device,
                  .ordinal = device.ordinal,
                  .process = one_per_process<Imports>().process,
                  .address = address,
                  .size = size};
  Address base;
  size_t whole;
  if (device.call(&Driver::address_range, &base, &whole, address) != 0 || address + size > base + whole ||
      device.call(&Driver::pointer_attribute, &exported.id, kBufferId, base) != 0 ||
      device.call(&Driver::export_memory, &exported.handle, base) != 0) {
    return {};
  }
  exported.offset = address - base;
  return exported;
}

}  // namespace shoal::device
