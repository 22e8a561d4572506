#include "../tensor/message.h"
#include "transport.h"

namespace mantissa::detail {

std::unique_ptr<Transport> connect_ranks(std::span<const std::byte> communicator) {
  if (!communicator.empty()) fail("World", "got a communicator, but Mantissa was built without MPI: run make MPI=1");
  if (is_launched())
    fail("World", "this process is one of several ranks, but Mantissa was built without MPI: run make MPI=1");
  return std::make_unique<Transport>();
}

}  // namespace mantissa::detail
