// Errors: thrown inside the library, and given to a communicator's handler where the call returns to the program.
#pragma once

#include <fmt/core.h>

#include <memory>
#include <stdexcept>
#include <string>

#include "abi.hpp"

namespace colligo::mpi {

class Communicator;

class MpiError : public std::runtime_error {
 public:
  MpiError(int its_class, const std::string& text) : std::runtime_error(text), error_class(its_class) {}

  /// Classifies any exception, such as one of Colligo's.
  static MpiError from(const std::exception& error);

  int error_class;
  /// Whether the text is Colligo's, which names the call and the communicator itself.
  bool is_complete = false;
  /// Whose handler gets it, if not that of the call's own communicator.
  std::shared_ptr<Communicator> comm;
};

template <class... Values>
[[noreturn, gnu::cold, gnu::noinline]] void fail(int error_class, fmt::format_string<Values...> format,
                                                 Values... values) {
  throw MpiError(error_class, fmt::vformat(format, fmt::make_format_args(values...)));
}

/// Throws for a handle that names no object. `kind` is as in "communicator".
[[noreturn, gnu::cold, gnu::noinline]] void fail_for_handle(int error_class, const char* kind, int handle, int null);

/// Makes an error code of `error`'s class, for which MPI_Error_string gives its text.
int code_for(const MpiError& error, const char* function);

/// Gives the error of a call to the handler of `comm`, and returns its code if the handler returns.
int raise_error(const std::exception& error, const char* function, MPI_Comm comm);

/// Throws unless `handler` names an error handler.
void check_errhandler(MPI_Errhandler handler);

inline bool is_fatal(MPI_Errhandler handler) { return handler == MPI_ERRORS_ARE_FATAL || handler == MPI_ERRORS_ABORT; }

/// The value of the attribute MPI_LASTUSEDCODE.
extern int last_used_code;

}  // namespace colligo::mpi
