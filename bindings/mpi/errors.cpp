// Error classes, codes and handlers.
#include "errors.hpp"

#include <colligo/error.hpp>
#include <map>
#include <optional>

#include "communicators.hpp"
#include "environment.hpp"
#include "functions.hpp"

namespace colligo::mpi {

int last_used_code = MPI_ERR_LASTCODE;

namespace {

constexpr std::pair<int, const char*> class_texts[] = {
    {MPI_SUCCESS, "MPI_SUCCESS: no error"},
    {MPI_ERR_BUFFER, "MPI_ERR_BUFFER: invalid buffer"},
    {MPI_ERR_COUNT, "MPI_ERR_COUNT: invalid count"},
    {MPI_ERR_TYPE, "MPI_ERR_TYPE: invalid or mismatched datatype"},
    {MPI_ERR_TAG, "MPI_ERR_TAG: invalid tag"},
    {MPI_ERR_COMM, "MPI_ERR_COMM: invalid communicator"},
    {MPI_ERR_RANK, "MPI_ERR_RANK: invalid rank"},
    {MPI_ERR_ROOT, "MPI_ERR_ROOT: invalid root"},
    {MPI_ERR_GROUP, "MPI_ERR_GROUP: invalid group"},
    {MPI_ERR_OP, "MPI_ERR_OP: invalid operation"},
    {MPI_ERR_TOPOLOGY, "MPI_ERR_TOPOLOGY: invalid topology"},
    {MPI_ERR_DIMS, "MPI_ERR_DIMS: invalid dimensions"},
    {MPI_ERR_ARG, "MPI_ERR_ARG: invalid argument"},
    {MPI_ERR_UNKNOWN, "MPI_ERR_UNKNOWN: unknown error"},
    {MPI_ERR_TRUNCATE, "MPI_ERR_TRUNCATE: message truncated"},
    {MPI_ERR_OTHER, "MPI_ERR_OTHER: other error"},
    {MPI_ERR_INTERN, "MPI_ERR_INTERN: internal error"},
    {MPI_ERR_IN_STATUS, "MPI_ERR_IN_STATUS: the error is in a status"},
    {MPI_ERR_PENDING, "MPI_ERR_PENDING: the request is pending"},
    {MPI_ERR_REQUEST, "MPI_ERR_REQUEST: invalid request"},
    {MPI_ERR_INFO, "MPI_ERR_INFO: invalid info object"},
    {MPI_ERR_INFO_KEY, "MPI_ERR_INFO_KEY: invalid info key"},
    {MPI_ERR_INFO_VALUE, "MPI_ERR_INFO_VALUE: invalid info value"},
    {MPI_ERR_INFO_NOKEY, "MPI_ERR_INFO_NOKEY: no such info key"},
    {MPI_ERR_NO_MEM, "MPI_ERR_NO_MEM: out of memory"},
    {MPI_ERR_NOT_SAME, "MPI_ERR_NOT_SAME: ranks made different collective calls"},
    {MPI_ERR_UNSUPPORTED_DATAREP, "MPI_ERR_UNSUPPORTED_DATAREP: unsupported data representation"},
    {MPI_ERR_UNSUPPORTED_OPERATION, "MPI_ERR_UNSUPPORTED_OPERATION: unsupported operation"},
    {MPI_ERR_KEYVAL, "MPI_ERR_KEYVAL: invalid keyval"},
    {MPI_ERR_PROC_ABORTED, "MPI_ERR_PROC_ABORTED: another rank has aborted or is lost"},
    {MPI_ERR_VALUE_TOO_LARGE, "MPI_ERR_VALUE_TOO_LARGE: the value is too large to store"},
    {MPI_ERR_ERRHANDLER, "MPI_ERR_ERRHANDLER: invalid error handler"},
};

/// A code of the library's has its class in the lowest byte. Above that is a serial number, or 0 for the class itself.
constexpr int class_bits = 8;
constexpr int last_serial = (MPI_ERR_LASTCODE >> class_bits) - 1;

/// The texts of the latest codes, and the classes and codes that the program has added.
struct ErrorCodes {
  struct Added {
    int error_class;
    std::optional<std::string> text{};
  };

  std::mutex mutex;
  int serial = 0;
  std::array<std::pair<int, std::string>, 64> latest;
  int last_added = MPI_ERR_LASTCODE;
  std::map<int, Added> added;

  auto& entry_of(int code) { return latest[static_cast<std::size_t>(code >> class_bits) % latest.size()]; }

  Added& find_added(int code) {
    const auto found = added.find(code);
    if (found == added.end()) fail(MPI_ERR_ARG, "the program has not added the error code {}", code);
    return found->second;
  }
};

ErrorCodes& error_codes = *new ErrorCodes;

using ErrorHandler = std::function<void(MPI_Comm, int)>;

/// A handler stays here for good, because communicators refer to it by its handle.
HandleTable<std::unique_ptr<ErrorHandler>, MPI_ERRHANDLER_NULL> error_handlers;

template <class Type>
bool is_a(const std::exception& error) {
  return dynamic_cast<const Type*>(&error) != nullptr;
}

int class_of(int code) {
  if (code >= 0 && code < MPI_ERR_LASTCODE) return code % (1 << class_bits);
  const std::lock_guard lock(error_codes.mutex);
  const auto found = error_codes.added.find(code);
  return found != error_codes.added.end() ? found->second.error_class : MPI_ERR_UNKNOWN;
}

std::string text_of(int code) {
  const int error_class = class_of(code);
  const std::lock_guard lock(error_codes.mutex);
  if (const auto found = error_codes.added.find(code); found != error_codes.added.end()) {
    return found->second.text.value_or("");
  }
  if (const auto& [latest, text] = error_codes.entry_of(code); latest == code && code != MPI_SUCCESS) return text;
  for (const auto& [known, text] : class_texts) {
    if (known == error_class) return text;
  }
  return fmt::format("an error of MPI's class {}", error_class);
}

/// The communicator whose handler gets an error of a call on `handle`. Null if MPI is not running.
Communicator* responsible_for(MPI_Comm handle) {
  if (Communicator* const comm = find_communicator(handle)) return comm;
  // MPI 4 names MPI_COMM_SELF here, but older programs set their handler on MPI_COMM_WORLD.
  Communicator* const self = find_communicator(MPI_COMM_SELF);
  return self != nullptr && self->errhandler != MPI_ERRORS_ARE_FATAL ? self : find_communicator(MPI_COMM_WORLD);
}

void invoke_handler(const Communicator* comm, int code) {
  const MPI_Errhandler handler = comm != nullptr ? comm->errhandler.load() : int{MPI_ERRORS_ARE_FATAL};
  if (is_fatal(handler)) end_job(1, "colligo: " + text_of(code), class_of(code) == MPI_ERR_PROC_ABORTED);
  if (handler != MPI_ERRORS_RETURN) (**error_handlers.find(handler))(comm->handle, code);
}

int add_error_code(std::optional<int> error_class) {
  const std::lock_guard lock(error_codes.mutex);
  const int code = ++error_codes.last_added;
  error_codes.added[code] = {error_class.value_or(code)};
  if (!error_class) last_used_code = code;
  return code;
}

template <bool is_class>
void remove_error_code(int code) {
  const std::lock_guard lock(error_codes.mutex);
  const ErrorCodes::Added& entry = error_codes.find_added(code);
  if ((entry.error_class == code) != is_class)
    fail(MPI_ERR_ARG, "{} is no error {}", code, is_class ? "class" : "code");
  if (entry.text) fail(MPI_ERR_ARG, "{} still has an error string", code);
  for (const auto& [other, added] : error_codes.added) {
    if (other != code && added.error_class == code)
      fail(MPI_ERR_ARG, "the class {} still has the code {}", code, other);
  }
  error_codes.added.erase(code);
}

void add_error_string(int code, const char* text) {
  const std::lock_guard lock(error_codes.mutex);
  error_codes.find_added(code).text = required(text, "string");
}

void remove_error_string(int code) {
  const std::lock_guard lock(error_codes.mutex);
  error_codes.find_added(code).text.reset();
}

void create_errhandler(void (*function)(MPI_Comm*, int*, ...), MPI_Errhandler& handler) {
  required(function, "function");
  handler = error_handlers.add(
      std::make_unique<ErrorHandler>([function](MPI_Comm comm, int code) { function(&comm, &code, nullptr); }));
}

/// For the Fortran library of MPICH 5.
void create_errhandler_with_state(void (*function)(MPI_Comm, int, void*), void (*)(void*), void* state,
                                  MPI_Errhandler& handler) {
  handler = error_handlers.add(
      std::make_unique<ErrorHandler>([function, state](MPI_Comm comm, int code) { function(comm, code, state); }));
}

void set_errhandler(Communicator& comm, MPI_Errhandler handler) {
  check_errhandler(handler);
  comm.errhandler = handler;
}

void get_errhandler(Communicator& comm, MPI_Errhandler& handler) { handler = comm.errhandler; }

void free_errhandler(MPI_Errhandler& handler) {
  check_errhandler(handler);
  handler = MPI_ERRHANDLER_NULL;
}

void call_errhandler(Communicator& comm, int code) { invoke_handler(&comm, code); }

}  // namespace

MpiError MpiError::from(const std::exception& error) {
  if (const auto* const own = dynamic_cast<const MpiError*>(&error)) return *own;
  if (is_a<std::bad_alloc>(error)) return {MPI_ERR_NO_MEM, "out of memory"};
  constexpr std::string_view prefix = "colligo: ";
  std::string_view text = error.what();
  const bool is_complete = text.starts_with(prefix);
  if (is_complete) text.remove_prefix(prefix.size());
  MpiError result(MPI_ERR_OTHER, std::string(text));
  result.is_complete = is_complete;
  if (is_a<InvalidArgument>(error)) result.error_class = MPI_ERR_ARG;
  if (is_a<Mismatch>(error)) result.error_class = MPI_ERR_NOT_SAME;
  if (is_a<PeerLost>(error) || is_a<Aborted>(error)) result.error_class = MPI_ERR_PROC_ABORTED;
  return result;
}

void fail_for_handle(int error_class, const char* kind, int handle, int null) {
  if (handle == null) fail(error_class, "the {} is null", kind);
  fail(error_class, "{:#x} is no {}, or has been freed", std::bit_cast<unsigned>(handle), kind);
}

int code_for(const MpiError& error, const char* function) {
  std::string text = error.what();
  if (!error.is_complete) {
    const Communicator* const comm = error.comm ? error.comm.get() : find_communicator(MPI_COMM_WORLD);
    const std::string rank = comm != nullptr ? fmt::format(" on rank {}", comm->rank()) : "";
    const std::string where = error.comm ? fmt::format(" of {}", comm->title()) : "";
    const std::string class_text = text_of(error.error_class);
    text = fmt::format("{}{}{}: {} ({})", function, rank, where, text, class_text.substr(0, class_text.find(':')));
  } else if (error.comm && error.comm->is_renamed()) {
    text += fmt::format("\n  the program calls this communicator {:?}", error.comm->title());
  }
  const std::lock_guard lock(error_codes.mutex);
  error_codes.serial = error_codes.serial % last_serial + 1;
  const int code = error_codes.serial << class_bits | error.error_class;
  error_codes.entry_of(code) = {code, std::move(text)};
  return code;
}

int raise_error(const std::exception& error, const char* function, MPI_Comm comm) {
  MpiError classified = MpiError::from(error);
  if (Communicator* const own = find_communicator(comm); own != nullptr && !classified.comm)
    classified.comm = own->share();
  const int code = code_for(classified, function);
  invoke_handler(classified.comm ? classified.comm.get() : responsible_for(comm), code);
  return code;
}

void check_errhandler(MPI_Errhandler handler) {
  if (is_fatal(handler) || handler == MPI_ERRORS_RETURN || error_handlers.find(handler) != nullptr) return;
  fail_for_handle(MPI_ERR_ERRHANDLER, "error handler", handler, MPI_ERRHANDLER_NULL);
}

void define_errors(Functions& functions) {
  functions.add<[](int code, int& error_class) { error_class = class_of(code); }>("MPI_Error_class");
  functions
      .add<[](int code, char* text, int& length) { length = copy_text(text_of(code), text, MPI_MAX_ERROR_STRING); }>(
          "MPI_Error_string");
  functions.add<[](int& added) { added = add_error_code({}); }>("MPI_Add_error_class");
  functions.add<[](int error_class, int& added) { added = add_error_code(error_class); }>("MPI_Add_error_code");
  functions.add<add_error_string>("MPI_Add_error_string");
  functions.add<remove_error_code<true>>("MPI_Remove_error_class");
  functions.add<remove_error_code<false>>("MPI_Remove_error_code");
  functions.add<remove_error_string>("MPI_Remove_error_string");
  functions.add<create_errhandler>("MPI_Comm_create_errhandler", "MPI_Errhandler_create");
  functions.add<create_errhandler_with_state>("MPIX_Comm_create_errhandler_x");
  functions.add<set_errhandler>("MPI_Comm_set_errhandler", "MPI_Errhandler_set");
  functions.add<get_errhandler>("MPI_Comm_get_errhandler", "MPI_Errhandler_get");
  functions.add<free_errhandler>("MPI_Errhandler_free");
  functions.add<call_errhandler>("MPI_Comm_call_errhandler");
}

}  // namespace colligo::mpi
