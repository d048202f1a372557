#include "attributes.hpp"

#include <algorithm>

#include "communicators.hpp"
#include "datatypes.hpp"
#include "functions.hpp"

namespace colligo::mpi {
namespace {

using Language = Attributes::Language;
using CopyAttribute = int(int owner, int keyval, void* state, void* value, void* copy, int* flag);
using DeleteAttribute = int(int owner, int keyval, void* value, void* state);

struct Keyval {
  CopyAttribute* copy;
  DeleteAttribute* erase;
  void* state;
};

/// A keyval stays here for good, because attributes may outlive the program's handle to it.
HandleTable<std::unique_ptr<Keyval>, MPI_KEYVAL_INVALID> keyvals;

std::mutex attributes_mutex;  // Guards the lists of all `Attributes`.

const Keyval& keyval_of(int handle) {
  const auto* const keyval = keyvals.find(handle);
  if (keyval == nullptr) fail_for_handle(MPI_ERR_KEYVAL, "keyval of the program's", handle, MPI_KEYVAL_INVALID);
  return **keyval;
}

void check_callback(int result, const char* which) {
  if (result != MPI_SUCCESS) fail(MPI_ERR_OTHER, "an attribute's {} callback returned {}", which, result);
}

/// The value of a predefined attribute: null if it is not set, and nothing if `keyval` is not predefined.
std::optional<const int*> predefined_attribute(int keyval) {
  static constexpr int greatest_tag = INT_MAX;
  static constexpr int no_rank = MPI_PROC_NULL;
  static constexpr int any_rank = MPI_ANY_SOURCE;
  static constexpr int zero = 0;
  switch (keyval) {
    case MPI_TAG_UB: return &greatest_tag;
    case MPI_HOST: return &no_rank;
    case MPI_IO: return &any_rank;
    case MPI_WTIME_IS_GLOBAL: return &zero;
    case MPI_LASTUSEDCODE: return &last_used_code;
    case MPI_UNIVERSE_SIZE:
    case MPI_APPNUM: return nullptr;
    default: return std::nullopt;
  }
}

void create_keyval(CopyAttribute* copy, DeleteAttribute* erase, int& keyval, void* state) {
  keyval = keyvals.add(std::make_unique<Keyval>(Keyval{copy, erase, state}));
}

void free_keyval(int& keyval) {
  keyval_of(keyval);
  keyval = MPI_KEYVAL_INVALID;
}

/// MPI_DUP_FN.
int copy_as_it_is(int, int, void*, void* value, void** copy, int* flag) {
  *copy = value;
  *flag = 1;
  return MPI_SUCCESS;
}

// In the next two, `from_fortran` is not 0 for a call from MPICH's Fortran library.

template <class Object>
void set_attribute_from(Object& object, int keyval, void* value, int from_fortran) {
  object.attributes.set(object.handle, keyval, value, Language{from_fortran != 0});
}

template <class Object>
void get_attribute_from(Object& object, int keyval, void*& value, int& flag, int from_fortran) {
  std::optional<void*> found;
  if (const auto for_c = predefined_attribute(keyval)) {
    if (*for_c != nullptr) found = const_cast<int*>(*for_c);
  } else if (const auto for_fortran = predefined_attribute(keyval - 1)) {
    if (*for_fortran != nullptr) found = reinterpret_cast<void*>(MPI_Aint{**for_fortran});
  } else {
    found = object.attributes.get(keyval, Language{from_fortran != 0});
  }
  flag = found ? 1 : 0;
  if (found) value = *found;
}

template <class Object>
void set_attribute(Object& object, int keyval, void* value) {
  set_attribute_from(object, keyval, value, 0);
}

template <class Object>
void get_attribute(Object& object, int keyval, void*& value, int& flag) {
  get_attribute_from(object, keyval, value, flag, 0);
}

template <class Object>
void delete_attribute(Object& object, int keyval) {
  object.attributes.erase(object.handle, keyval);
}

}  // namespace

void Attributes::set(int owner, int keyval, void* value, Language language) {
  erase(owner, keyval);
  const std::lock_guard lock(attributes_mutex);
  list_.push_back({keyval, value, language});
}

std::optional<void*> Attributes::get(int keyval, Language language) {
  keyval_of(keyval);
  const std::lock_guard lock(attributes_mutex);
  const auto found = std::ranges::find(list_, keyval, &Attribute::keyval);
  if (found == list_.end()) return std::nullopt;
  return found->language == Language::fortran && language == Language::c ? &found->value : found->value;
}

void Attributes::erase(int owner, int keyval) {
  const Keyval& callbacks = keyval_of(keyval);
  const std::optional<void*> value = get(keyval, Language::fortran);
  if (!value) return;
  if (callbacks.erase != nullptr) check_callback(callbacks.erase(owner, keyval, *value, callbacks.state), "delete");
  const std::lock_guard lock(attributes_mutex);
  list_.remove_if([&](const Attribute& attribute) { return attribute.keyval == keyval; });
}

void Attributes::clear(int owner) {
  for (std::unique_lock lock(attributes_mutex); !list_.empty(); lock.lock()) {
    const int keyval = list_.back().keyval;
    lock.unlock();
    erase(owner, keyval);
  }
}

Attributes Attributes::copy(int owner) const {
  std::unique_lock lock(attributes_mutex);
  const std::list<Attribute> originals = list_;
  lock.unlock();
  Attributes copies;
  for (Attribute attribute : originals) {
    const Keyval& callbacks = keyval_of(attribute.keyval);
    if (callbacks.copy == nullptr) continue;
    int flag = 0;
    check_callback(callbacks.copy(owner, attribute.keyval, callbacks.state, attribute.value, &attribute.value, &flag),
                   "copy");
    if (flag != 0) copies.list_.push_back(attribute);
  }
  return copies;
}

void define_attributes(Functions& functions) {
  functions.add<create_keyval>("MPI_Comm_create_keyval", "MPI_Keyval_create", "MPI_Type_create_keyval");
  functions.add<free_keyval>("MPI_Comm_free_keyval", "MPI_Keyval_free", "MPI_Type_free_keyval");
  functions.add<copy_as_it_is>("MPIR_Dup_fn");
  functions.add<set_attribute<Communicator>>("MPI_Comm_set_attr", "MPI_Attr_put");
  functions.add<get_attribute<Communicator>>("MPI_Comm_get_attr", "MPI_Attr_get");
  functions.add<delete_attribute<Communicator>>("MPI_Comm_delete_attr", "MPI_Attr_delete");
  functions.add<set_attribute<Datatype>>("MPI_Type_set_attr");
  functions.add<get_attribute<Datatype>>("MPI_Type_get_attr");
  functions.add<delete_attribute<Datatype>>("MPI_Type_delete_attr");
  functions.add<set_attribute_from<Communicator>>("MPII_Comm_set_attr");
  functions.add<get_attribute_from<Communicator>>("MPII_Comm_get_attr");
  functions.add<set_attribute_from<Datatype>>("MPII_Type_set_attr");
  functions.add<get_attribute_from<Datatype>>("MPII_Type_get_attr");
}

}  // namespace colligo::mpi
