// Sends each collective call over the link that suits its device: MPI for the CPU, NCCL for GPUs, and where NCCL cannot
// serve, MPI by way of the host's memory.
#pragma once

#include <map>
#include <vector>

#include "../tensor/backend.h"
#include "transport.h"

namespace mantissa::detail {

class Router final : public Channel {
 public:
  explicit Router(Transport& host) : host_(host) {}

  /// All ranks call this together before the collectives of an evaluation, with the index of each one's device.
  void connect(const std::vector<int>& devices);
  void run(const Call& call) override;
  /// Whether a graph can hold the calls.
  bool stays_on_device() const { return gpus_ != nullptr; }

  /// See `GpuLink`.
  void flush();
  void close();

  /// How many collectives have really been started since `connect`.
  std::int64_t started = 0;

 private:
  Transport& host_;
  std::map<std::vector<int>, std::unique_ptr<GpuLink>> links_;  // null where NCCL cannot serve
  GpuLink* gpus_ = nullptr;
  std::vector<std::pair<Array, Array>> staged_;  // arrays on a GPU, and their copies that are being exchanged
};

/// An operand as a link takes it.
inline Link::Span span_of(const Array& array, const Parts& parts) { return {array.data<char>(), array.dtype(), parts}; }

}  // namespace mantissa::detail
