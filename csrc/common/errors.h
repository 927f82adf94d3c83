// Errors that reach Python as ProbestoreError, and BadArgument as its subclass InvalidInputError.
#pragma once

#include <stdexcept>
#include <string>

namespace probestore {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};
struct BadArgument : Error {
  using Error::Error;
};
struct CudaFailure : Error {
  using Error::Error;
};

}  // namespace probestore
