#include "bindings/torch_state.h"

#include <dlfcn.h>
#include <nanobind/stl/string_view.h>

#include "base/table.h"

namespace shoal {
namespace {

// c10::impl::raw_local_dispatch_key_set, a thread-local variable with the included and the excluded keys.
constexpr const char* kDispatchKeysSymbol = "_ZN3c104impl26raw_local_dispatch_key_setE";
using DispatchKeys = std::array<uint64_t, 2>;

// Interned names spare each look-up the making and hashing of a string.
struct Names {
  PyObject* world = PyUnicode_InternFromString("_world");
  PyObject* default_group = PyUnicode_InternFromString("_default_pg");
  PyObject* group_ranks = PyUnicode_InternFromString("pg_group_ranks");
  PyObject* coalescing = PyUnicode_InternFromString("_pg_coalesce_state");
  PyObject* outputs = PyUnicode_InternFromString("_outputs");
  PyObject* requests = PyUnicode_InternFromString("_requests");
  PyObject* op = PyUnicode_InternFromString("op");
  PyObject* tensor = PyUnicode_InternFromString("tensor");
  PyObject* group = PyUnicode_InternFromString("group");
  PyObject* tag = PyUnicode_InternFromString("tag");
  PyObject* group_peer = PyUnicode_InternFromString("group_peer");
};

const Names& names() {
  static const Names instance;
  return instance;
}

nb::handle item(nb::handle dict, nb::handle key) { return PyDict_GetItem(dict.ptr(), key.ptr()); }

bool is_true(nb::handle value) { return !value.is_valid() || PyObject_IsTrue(value.ptr()); }

}  // namespace

TorchState::TorchState(nb::handle parts)
    : tensors(nb::cast<TensorReader>(parts.attr("tensors"))),
      work_type_(parts.attr("work_type")),
      entry_type_(parts.attr("entry_type")),
      isend_(parts.attr("isend")),
      irecv_(parts.attr("irecv")),
      c10d_globals_(parts.attr("c10d_globals")),
      groups_(parts.attr("groups")),
      look_up_group_(parts.attr("look_up_group")),
      has_function_mode_(parts.attr("has_function_mode")),
      graphs_may_wait_(parts.attr("graphs_may_wait")),
      c10_(nb::cast<bool>(parts.attr("is_tested")) ? dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD) : nullptr) {
  for (nb::handle flag : parts.attr("flags")) flags_.emplace_back(flag[0], flag[1]);
  for (nb::handle check : parts.attr("dispatch_checks")) dispatch_checks_.push_back(nb::borrow(check));
  for (const auto [name, op] : nb::cast<nb::dict>(parts.attr("reductions"))) {
    const size_t index = index_named(kReductionNames, nb::cast<std::string_view>(name), "reduction");
    reductions_.emplace_back(nb::borrow(op), Reduction(index));
  }
}

nb::handle TorchState::world() const {
  const nb::handle found = item(c10d_globals_, names().world);
  return found.is_valid() ? found : nb::none();
}

// Asking torch three questions takes a tenth of a short call. But the answers can change only together with
// the thread's dispatch keys, so a thread remembers the last keys under which all were no.
bool TorchState::is_dispatch_redirected() const {
  static thread_local struct {
    const DispatchKeys* current = nullptr;
    std::optional<DispatchKeys> plain;
  } keys;
  if (keys.current && keys.plain == *keys.current) return false;
  if (std::ranges::any_of(dispatch_checks_, [](nb::handle check) { return ask(check); })) return true;
  if (!keys.current && c10_)
    keys.current = static_cast<const DispatchKeys*>(dlsym(c10_, kDispatchKeysSymbol));
  if (keys.current) keys.plain = *keys.current;
  return false;
}

bool TorchState::is_observed(bool is_async) const {
  for (const auto& [globals, name] : flags_) {
    if (is_true(item(globals, name))) return true;
  }
  return ask(has_function_mode_) || is_dispatch_redirected() ||
         is_true(nb::getattr(world(), names().coalescing, nb::handle())) ||
         (is_async && ask(graphs_may_wait_));
}

std::optional<TorchGroup> TorchState::find_group(nb::handle given, bool is_async) const {
  nb::object group =
      given.is_none() ? nb::getattr(world(), names().default_group, nb::none()) : nb::borrow(given);
  nb::object entry = nb::borrow(item(groups_, nb::steal(PyLong_FromVoidPtr(group.ptr()))));
  if (!entry.is_valid()) entry = look_up_group_(group);
  if (entry.is_none() || is_observed(is_async)) return std::nullopt;
  const auto field = [&](int index) { return nb::handle(PyTuple_GET_ITEM(entry.ptr(), index)); };
  return TorchGroup{std::move(group), nb::borrow(field(0)), nb::inst_ptr<GroupHandle>(field(1)),
                    field(2).is(Py_True)};
}

nb::object TorchState::group_ranks(nb::handle group) const {
  if (group.is(nb::getattr(world(), names().default_group, nb::none()))) return nb::none();
  const nb::handle ranks = item(nb::getattr(world(), names().group_ranks), group);
  return ranks.is_valid() ? nb::borrow(ranks) : nb::dict();
}

int TorchState::to_group_rank(nb::handle group, nb::handle global_rank) const {
  if (as_rank(global_rank) < 0) return -1;
  const nb::object ranks = group_ranks(group);
  const nb::handle rank = ranks.is_none() ? global_rank : item(ranks, global_rank);
  return rank.is_valid() ? as_rank(rank) : -1;
}

int TorchState::to_global_rank(nb::handle group, int group_rank) const {
  const nb::object ranks = group_ranks(group);
  if (ranks.is_none()) return group_rank;
  for (const auto [global, own] : nb::cast<nb::dict>(ranks)) {
    if (as_rank(own) == group_rank) return as_rank(global);
  }
  return -1;
}

nb::object TorchState::make_work(nb::list outputs, nb::handle request) const {
  nb::object work = work_type_();
  nb::setattr(work, names().outputs, outputs);
  nb::setattr(work, names().requests, nb::make_tuple(request));
  return work;
}

std::optional<BatchEntry> TorchState::read_entry(nb::handle entry) const {
  if (!entry.type().is(entry_type_)) return std::nullopt;
  const auto field = [&](nb::handle name) { return nb::getattr(entry, name); };
  const nb::object op = field(names().op);
  if (!op.is(isend_) && !op.is(irecv_)) return std::nullopt;
  return BatchEntry{op.is(isend_), field(names().tensor), field(names().group), field(names().tag),
                    field(names().group_peer)};
}

// Reductions are compared by identity, since comparing torch's enums is slow.
std::optional<Reduction> TorchState::reduction(nb::handle op) const {
  for (const auto& [known, reduction] : reductions_) {
    if (op.is(known)) return reduction;
  }
  return std::nullopt;
}

}  // namespace shoal
