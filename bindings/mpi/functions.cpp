#include "functions.hpp"

#include <algorithm>

#include "implementation.hpp"

namespace colligo::mpi {
namespace {

const Functions& all_functions() {
  static const Functions* const all = [] {  // Never destroyed, like all that a program's own destructors may use.
    auto* const functions = new Functions;
    for (const auto define :
         {define_attributes, define_collectives, define_communicators, define_constructors, define_datatypes,
          define_environment, define_errors, define_groups, define_info, define_messages, define_neighborhoods,
          define_operators, define_packing, define_requests, define_send_buffers, define_status, define_topologies}) {
      define(*functions);
    }
    return functions;
  }();
  return *all;
}

int refuse_function(const char* name, MPI_Comm comm) {
  const MpiError error(MPI_ERR_UNSUPPORTED_OPERATION, "Colligo does not support this function");
  // By the standard, the tools interface returns its errors, and so does I/O unless the program says otherwise.
  // Programs use the first for optional features. But many ignore the result of I/O, and would lose data unnoticed.
  return std::string_view(name).starts_with("MPI_T_") ? code_for(error, name) : raise_error(error, name, comm);
}

}  // namespace

int copy_text(std::string_view text, char* to, int capacity) {
  if (capacity <= 0) return 0;
  const std::size_t length = text.copy(required(to, "buffer for the text"), static_cast<std::size_t>(capacity) - 1);
  to[length] = '\0';
  return static_cast<int>(length);
}

void Functions::insert(std::string_view name, void* address, const char* letters, const char*& first_name) {
  const auto entry = entries_.emplace(name, Entry{address, letters}).first;
  if (first_name == nullptr) first_name = entry->first.c_str();
}

void* Functions::find(std::string_view name, std::string_view parameters) const {
  const auto entry = entries_.find(name);
  if (entry == entries_.end()) return nullptr;
  // A function whose parameters differ from MPICH's would read garbage. It counts as missing, which a test notices.
  const auto alike = [](char own, char theirs) { return (own == 'w') == (theirs == 'w'); };
  return std::ranges::equal(std::string_view(entry->second.letters), parameters, alike) ? entry->second.address
                                                                                        : nullptr;
}

}  // namespace colligo::mpi

const colligo::mpi::Implementation colligo_mpi_implementation{
    [](const char* name, const char* parameters) { return colligo::mpi::all_functions().find(name, parameters); },
    colligo::mpi::refuse_function};
