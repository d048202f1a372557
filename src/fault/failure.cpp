#include "fault/failure.hpp"

#include "trace/flight_recorder.hpp"
#include "util/printable.hpp"

namespace colligo::fault {

Failure Failure::of(const Error& error) {
  const Fault type = dynamic_cast<const Mismatch*>(&error) != nullptr       ? Fault::mismatch
                     : dynamic_cast<const Unresponsive*>(&error) != nullptr ? Fault::unresponsive
                     : dynamic_cast<const PeerLost*>(&error) != nullptr     ? Fault::peer_lost
                     : dynamic_cast<const Timeout*>(&error) != nullptr      ? Fault::timeout
                                                                            : Fault::aborted;
  return {type, error.culprits(), trace::FlightRecorder::unquoted(error.what())};
}

std::exception_ptr Failure::error() const {
  const std::string shown = printable_lines(text);
  switch (fault) {
    case Fault::mismatch: return std::make_exception_ptr(Mismatch(shown, culprits));
    case Fault::peer_lost: return std::make_exception_ptr(PeerLost(shown, culprits));
    case Fault::unresponsive: return std::make_exception_ptr(Unresponsive(shown, culprits));
    case Fault::timeout: return std::make_exception_ptr(Timeout(shown, culprits));
    case Fault::aborted: break;
  }
  return std::make_exception_ptr(Aborted(shown, culprits));
}

}  // namespace colligo::fault
