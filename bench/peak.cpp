#include "peak.h"

#include <mantissa.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "src/cpu/tile_unit.h"

namespace {

constexpr long rounds = 20'000'000;
constexpr int chains = 12;  // independent sums, enough to hide the instruction's latency

#ifdef __x86_64__
// Runs `instruction` on registers 0 to 11, with 14 and 15 as its operands.
#define LOOP(instruction, reg)                                                                                      \
  [] {                                                                                                              \
    long left = rounds;                                                                                             \
    asm volatile("vzeroall\n1:\n.irp i,0,1,2,3,4,5,6,7,8,9,10,11\n" instruction " %%" reg "14, %%" reg "15, %%" reg \
                 "\\i\n.endr\ndec %0\njnz 1b\nvzeroupper"                                                           \
                 : "+r"(left)                                                                                       \
                 :                                                                                                  \
                 : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10",   \
                   "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");                                                    \
  }

// One of AMX's instructions takes as long as 32 of the others, so this loop is that much shorter.
constexpr int tile_flops = 2 * 16 * 16 * 32, tile_slowness = 32;
void loop_on_tiles() {
  const auto* unit = mantissa::detail::cpu::tile_unit();
  long left = rounds / tile_slowness;
  unit->acquire();
  asm volatile("1:\n.irp i,0,1,2,3,4,5,0,1,2,3,4,5\ntdpbf16ps %%tmm6, %%tmm7, %%tmm\\i\n.endr\ndec %0\njnz 1b"
               : "+r"(left)
               :
               : "cc");
  unit->release();
}
#endif

struct Loop {
  void (*run)() = nullptr;
  int flops = 0;  // of one instruction
};

Loop loop_for([[maybe_unused]] const std::string& precision) {
#ifdef __x86_64__
  const std::string isa = mantissa::cpu_isa();
  if (precision == "bf16" && mantissa::detail::cpu::tile_unit()) return {loop_on_tiles, tile_flops / tile_slowness};
  if (precision == "bf16" && (isa == "avx512bf16" || isa == "amx")) return {LOOP("vdpbf16ps", "zmm"), 64};
  if (isa.starts_with("avx512") || isa == "amx") {
    return precision == "fp64" ? Loop{LOOP("vfmadd231pd", "zmm"), 16} : Loop{LOOP("vfmadd231ps", "zmm"), 32};
  }
  if (isa == "avx2")
    return precision == "fp64" ? Loop{LOOP("vfmadd231pd", "ymm"), 8} : Loop{LOOP("vfmadd231ps", "ymm"), 16};
#endif
  return {};
}

}  // namespace

double peak_gflops(const std::string& precision) {
  const Loop loop = loop_for(precision);
  double best = 0;
  for (int attempt = 0; loop.run && attempt < 4; ++attempt) {
    std::vector<std::thread> threads(mantissa::get_num_threads());
    const auto start = std::chrono::steady_clock::now();
    for (std::thread& thread : threads) thread = std::thread(loop.run);
    for (std::thread& thread : threads) thread.join();
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(threads.size()) * rounds * chains * loop.flops / time.count());
  }
  return best;
}
