#include "info.hpp"

#include <algorithm>
#include <cstring>

#include "functions.hpp"
#include "handles.hpp"

namespace colligo::mpi {
namespace {

HandleTable<std::unique_ptr<Info>, MPI_INFO_NULL> infos;

Info& info_of(MPI_Info handle) {
  if (handle == MPI_INFO_ENV) return environment_info();
  const auto* const info = infos.find(handle);
  if (info == nullptr) fail_for_handle(MPI_ERR_INFO, "info object", handle, MPI_INFO_NULL);
  return **info;
}

std::string key_of(const char* key) {
  const std::size_t length = key != nullptr ? std::strlen(key) : 0;
  if (length == 0 || length > MPI_MAX_INFO_KEY) fail(MPI_ERR_INFO_KEY, "the key has {} characters", length);
  return key;
}

void free_info(MPI_Info& handle) {
  if (&info_of(handle) == &environment_info()) fail(MPI_ERR_INFO, "MPI_INFO_ENV cannot be freed");
  infos.remove(std::exchange(handle, MPI_INFO_NULL));
}

void set_hint(MPI_Info handle, const char* key, const char* value) {
  if (value == nullptr || std::strlen(value) > MPI_MAX_INFO_VAL)
    fail(MPI_ERR_INFO_VALUE, "the value is null or too long");
  info_of(handle).set(key_of(key), value);
}

void delete_hint(MPI_Info handle, const char* key) {
  const auto has_key = [wanted = key_of(key)](const auto& entry) { return entry.first == wanted; };
  if (std::erase_if(info_of(handle).entries, has_key) == 0) fail(MPI_ERR_INFO_NOKEY, "there is no key {:?}", key);
}

/// `capacity` includes the final zero, and becomes what the whole value needs.
void get_hint_string(MPI_Info handle, const char* key, int& capacity, char* value, int& flag) {
  const std::optional<std::string> found = info_of(handle).get(key_of(key));
  flag = found ? 1 : 0;
  if (found) copy_text(*found, value, std::exchange(capacity, static_cast<int>(found->size()) + 1));
}

void get_hint(MPI_Info handle, const char* key, int length, char* value, int& flag) {
  int capacity = std::min<int>(length, MPI_MAX_INFO_VAL) + 1;
  get_hint_string(handle, key, capacity, value, flag);
}

void get_hint_length(MPI_Info handle, const char* key, int& length, int& flag) {
  int capacity = 0;
  get_hint_string(handle, key, capacity, nullptr, flag);
  if (flag != 0) length = capacity - 1;
}

void get_nth_key(MPI_Info handle, int index, char* key) {
  const auto& entries = info_of(handle).entries;
  if (index < 0 || index >= std::ssize(entries)) fail(MPI_ERR_ARG, "there is no key {} of {}", index, entries.size());
  copy_text(entries[index].first, key, MPI_MAX_INFO_KEY + 1);
}

void create_environment_info(int, char**, MPI_Info& result) { result = add_info(environment_info()); }

}  // namespace

void Info::set(const std::string& key, const std::string& value) {
  const auto found = std::ranges::find(entries, key, &decltype(entries)::value_type::first);
  (found != entries.end() ? *found : entries.emplace_back()) = {key, value};
}

std::optional<std::string> Info::get(const std::string& key) const {
  const auto found = std::ranges::find(entries, key, &decltype(entries)::value_type::first);
  return found != entries.end() ? std::optional(found->second) : std::nullopt;
}

const Info& hints_of(MPI_Info handle) {
  static const Info& none = *new Info;
  return handle == MPI_INFO_NULL ? none : info_of(handle);
}

MPI_Info add_info(Info info) { return infos.add(std::make_unique<Info>(std::move(info))); }

Info& environment_info() {
  static Info& info = *new Info{{{"command", program_invocation_name}}};
  return info;
}

void define_info(Functions& functions) {
  functions.add<[](MPI_Info& result) { result = add_info({}); }>("MPI_Info_create");
  functions.add<[](MPI_Info info, MPI_Info& copy) { copy = add_info(info_of(info)); }>("MPI_Info_dup");
  functions.add<[](MPI_Info info, int& keys) { keys = static_cast<int>(info_of(info).entries.size()); }>(
      "MPI_Info_get_nkeys");
  functions.add<create_environment_info>("MPI_Info_create_env");
  functions.add<free_info>("MPI_Info_free");
  functions.add<set_hint>("MPI_Info_set");
  functions.add<delete_hint>("MPI_Info_delete");
  functions.add<get_hint>("MPI_Info_get");
  functions.add<get_hint_string>("MPI_Info_get_string");
  functions.add<get_hint_length>("MPI_Info_get_valuelen");
  functions.add<get_nth_key>("MPI_Info_get_nthkey");
}

}  // namespace colligo::mpi
