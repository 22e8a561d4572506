#include "../tensor/message.h"
#include "transport.h"

namespace mantissa::detail {

std::unique_ptr<Transport> connect_ranks() {
  if (is_launched())
    fail("World", "this process is one of several ranks, but Mantissa was built without MPI: run make MPI=1");
  return nullptr;
}

}  // namespace mantissa::detail
