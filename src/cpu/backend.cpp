// The CPU back end: chooses an instruction set once, and sends each call to its kernel.
#include <chrono>
#include <cstdlib>
#include <cstring>

#include "../tensor/float_mode.h"
#include "../tensor/message.h"
#include "runtime.h"
#include "tile_unit.h"

namespace mantissa::detail {
namespace cpu {

// simd/ is compiled once for each of these namespaces that the build asks for.
// clang-format off
namespace baseline { void dispatch(const Call& call); }
namespace avx2 { void dispatch(const Call& call); }
namespace avx512 { void dispatch(const Call& call); }
// clang-format on

namespace {

struct InstructionSet {
  const char* name;
  void (*run)(const Call&);
  bool bf16_dot_product = false, amx = false;
};

/// What both this build and this CPU have, from worst to best.
std::vector<InstructionSet> usable_sets() {
  std::vector<InstructionSet> sets;
#ifdef MANTISSA_WITH_baseline
  sets.push_back({"baseline", baseline::dispatch});
#endif
#ifdef MANTISSA_WITH_avx2
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back({"avx2", avx2::dispatch});
#endif
#ifdef MANTISSA_WITH_avx512
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", avx512::dispatch});
    if (__builtin_cpu_supports("avx512bf16")) sets.push_back({"avx512bf16", avx512::dispatch, true});
    if (sets.back().bf16_dot_product && has_amx()) sets.push_back({"amx", avx512::dispatch, true, true});
  }
#endif
  return sets;
}

InstructionSet choose_set() {
  const std::vector<InstructionSet> sets = usable_sets();
  if (sets.empty()) fail("MANTISSA_ISA", "this CPU has none of the instruction sets that Mantissa was built for");
  const char* wanted = std::getenv("MANTISSA_ISA");
  if (!wanted || !*wanted) return sets.back();
  for (const InstructionSet& set : sets) {
    if (std::strcmp(set.name, wanted) == 0) return set;
  }
  fail("MANTISSA_ISA", "cannot use \"", wanted, "\": this CPU and build have ",
       listed(sets, [](const InstructionSet& set) { return set.name; }));
}

const InstructionSet& chosen_set() {
  static const InstructionSet set = choose_set();
  return set;
}

class CpuBackend final : public Backend {
 public:
  void* allocate(std::size_t bytes) override { return allocate_buffer(bytes); }
  void release(void* data, std::size_t bytes) noexcept override { release_buffer(data, bytes); }
  void upload(void* to, const void* host, std::size_t bytes) override { std::memcpy(to, host, bytes); }
  void download(void* host, const void* from, std::size_t bytes) override { std::memcpy(host, from, bytes); }

  std::string describe() const override { return "cpu"; }

  void run(const Call& call) override {
    const DefaultFloatMode mode;
    chosen_set().run(call);
  }

  MemoryStats memory() override {
    const BufferUsage usage = buffer_usage();
    return {usage.live, usage.peak, usage.live + usage.cached};
  }

  void release_cached() override { release_cached_buffers(); }

  std::shared_ptr<const void> adopt(const char* op, const void* data, std::size_t /*bytes*/,
                                    std::shared_ptr<const void> owner) override {
    if (is_gpu_memory(data)) fail(op, "the memory is on a GPU, but the device is cpu: name the GPU in {.device = ...}");
    return owner;
  }

  std::function<double()> time(const std::function<void()>& work) override {
    const auto start = std::chrono::steady_clock::now();
    work();
    return [time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start)] { return time.count(); };
  }
};

}  // namespace

void run(const kind::Require& op, const Call& call) {
  if (*call.in[op.condition]->data<std::uint8_t>() != 0) return;
  fail_requirement(call.name, op.message, call.in[op.value] ? call.in[op.value]->data<double>() : nullptr);
}

void run(const kind::Routine& op, const Call& call) {
  auto run_tasks = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t task = begin; task < end; ++task) op.run(call, task);
  };
  try {
    parallel_for(op.tasks, op.work, run_tasks);
  } catch (const Error&) {
    run_tasks(0, op.tasks);  // so that the error is that of the first task that fails, whichever thread was faster
    throw;
  }
}

void run(const kind::Collective& op, const Call& call) { op.channel->run(call); }

bool uses_bf16_dot_product() { return chosen_set().bf16_dot_product; }
bool uses_amx() { return chosen_set().amx; }

}  // namespace cpu

Backend& cpu_backend() {
  static constinit cpu::CpuBackend instance;
  return instance;
}

}  // namespace mantissa::detail

std::string mantissa::cpu_isa() { return detail::cpu::chosen_set().name; }
