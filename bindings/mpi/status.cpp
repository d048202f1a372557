#include "status.hpp"

#include "datatypes.hpp"

namespace colligo::mpi {
namespace {

template <class Status>
Status& status_at(Status* status) {
  if (!is_wanted(status)) fail(MPI_ERR_ARG, "the status is null or MPI_STATUS_IGNORE");
  return *status;
}

void get_count(const MPI_Status* status, Datatype& type, CountResult count) {
  const MPI_Count bytes = bytes_in(status_at(status));
  count.set(bytes == 0 ? 0 : type.size > 0 && bytes % type.size == 0 ? bytes / type.size : MPI_Count{MPI_UNDEFINED});
}

void get_elements(const MPI_Status* status, Datatype& type, CountResult count) {
  const std::optional<Signature> filled = type.prefix(bytes_in(status_at(status)));
  count.set(filled ? filled->elements() : MPI_Count{MPI_UNDEFINED});
}

/// The bytes of the first `elements` basic elements in an array of `type`.
MPI_Count bytes_of_elements(const Datatype& type, MPI_Count elements) {
  if (type.size == 0) return 0;
  MPI_Count bytes = elements / type.signature.elements() * type.size;
  elements %= type.signature.elements();
  for (auto block = type.blocks.begin(); elements > 0; ++block) {
    const MPI_Count taken = std::min(elements, block->repeats * block->length * block->type->signature.elements());
    bytes += bytes_of_elements(*block->type, taken);
    elements -= taken;
  }
  return bytes;
}

void set_elements(MPI_Status* status, Datatype& type, Count elements) {
  if (elements < 0) fail(MPI_ERR_COUNT, "the count is {}", elements.value);
  set_bytes(status_at(status), bytes_of_elements(type, elements));
}

void test_cancelled(const MPI_Status* status, int& flag) { flag = status_at(status).count_hi_and_cancelled & 1; }

template <int MPI_Status::*field>
void get_field(const MPI_Status* status, int& value) {
  value = status_at(status).*field;
}

template <int MPI_Status::*field>
void set_field(MPI_Status* status, int value) {
  status_at(status).*field = value;
}

/// A status has the same layout in every language.
void convert_status(const MPI_Status* from, MPI_Status* to) { status_at(to) = status_at(from); }

}  // namespace

void define_status(Functions& functions) {
  functions.add_both<get_count>("MPI_Get_count");
  functions.add_both<get_elements>("MPI_Get_elements");
  functions.add<get_elements, true>("MPI_Get_elements_x");
  functions.add_both<set_elements>("MPI_Status_set_elements");
  functions.add<set_elements, true>("MPI_Status_set_elements_x");
  functions.add<test_cancelled>("MPI_Test_cancelled");
  functions.add<[](MPI_Status* status, int flag) { set_cancelled(status_at(status), flag); }>(
      "MPI_Status_set_cancelled");
  functions.add<get_field<&MPI_Status::MPI_SOURCE>>("MPI_Status_get_source");
  functions.add<get_field<&MPI_Status::MPI_TAG>>("MPI_Status_get_tag");
  functions.add<get_field<&MPI_Status::MPI_ERROR>>("MPI_Status_get_error");
  functions.add<set_field<&MPI_Status::MPI_SOURCE>>("MPI_Status_set_source");
  functions.add<set_field<&MPI_Status::MPI_TAG>>("MPI_Status_set_tag");
  functions.add<set_field<&MPI_Status::MPI_ERROR>>("MPI_Status_set_error");
  functions.add<convert_status>("MPI_Status_c2f", "MPI_Status_f2c", "MPI_Status_c2f08", "MPI_Status_f082c",
                                "MPI_Status_f2f08", "MPI_Status_f082f");
}

}  // namespace colligo::mpi
