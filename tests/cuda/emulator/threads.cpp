#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "emulator.h"

#ifndef __x86_64__
#error "the emulator's fibers are written for x86-64"
#endif

// Saves the callee's registers on this stack, and resumes another.
extern "C" void emulator_switch(void** save, void* resume);
asm(R"(.text
.globl emulator_switch
emulator_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax; jmp *%rax)");

constexpr std::size_t shared_bytes = 48 * 1024;
constexpr std::size_t shared_guard = 256;
namespace mantissa::detail::cuda {
uint4 shared_pool[(shared_bytes + shared_guard) / sizeof(uint4)];
}

namespace emulator {

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
Order order = Order::rotating;

namespace {

constexpr unsigned warp = 32;
constexpr std::size_t stack_bytes = 128 * 1024 + 320;  // not a power of two, so that the stacks spread over the cache

enum class State : std::uint8_t { ready, at_shuffle, at_barrier, done };

struct Fiber {
  void* stack = nullptr;
  State state = State::done;
  unsigned offered = 0, received = 0;
  int distance = 0;
};

Fiber fibers[1024];
void* scheduler;
const std::function<void()>* current_kernel;

void give_way(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  emulator_switch(&fiber.stack, scheduler);
}

[[noreturn]] void fiber_main() {
  while (true) {
    (*current_kernel)();
    give_way(State::done);
  }
}

void resume(unsigned thread) {
  Fiber& fiber = fibers[thread];
  if (!fiber.stack) {
    static char* const stacks = static_cast<char*>(std::aligned_alloc(64, std::size(fibers) * stack_bytes));
    void** top = reinterpret_cast<void**>(stacks + (thread + 1) * stack_bytes) - 2;
    *top = reinterpret_cast<void*>(fiber_main);
    fiber.stack = top - 6;
  }
  threadIdx = {thread, 0, 0};
  emulator_switch(&scheduler, fiber.stack);
}

std::vector<unsigned> sequence(unsigned count, Order how) {
  static std::minstd_rand random(1);
  std::vector<unsigned> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (how == Order::reverse) std::ranges::reverse(numbers);
  if (how == Order::random) std::ranges::shuffle(numbers, random);
  return numbers;
}

/// Runs a warp as far as it can go, through any shuffles, before the next has started. That is what exposes a race.
void run_warp(Fiber* lanes, const std::vector<unsigned>& lane_order) {
  while (true) {
    unsigned shuffling = 0;
    for (const unsigned lane : lane_order) {
      if (lanes[lane].state == State::ready) resume(lanes + lane - fibers);
      shuffling += lanes[lane].state == State::at_shuffle ? 1 : 0;
    }
    if (shuffling == 0) return;
    if (shuffling != warp) fault("only some lanes of a warp reached a shuffle");
    for (unsigned lane = 0; lane < warp; ++lane) {
      if (lanes[lane].state != State::at_shuffle) continue;
      lanes[lane].received = lanes[lane ^ lanes[lane].distance].offered;
      lanes[lane].state = State::ready;
    }
  }
}

void run_block(const std::vector<unsigned>& warps, const std::vector<unsigned>& lanes) {
  for (unsigned t = 0; t < blockDim.x; ++t) fibers[t].state = State::ready;
  while (true) {
    for (const unsigned w : warps) run_warp(fibers + w * warp, lanes);
    unsigned waiting = 0;
    for (unsigned t = 0; t < blockDim.x; ++t) {
      if (fibers[t].state != State::at_barrier) continue;
      fibers[t].state = State::ready;
      ++waiting;
    }
    if (waiting == 0) return;
    if (waiting != blockDim.x) fault("only some threads of a block reached a barrier");
  }
}

}  // namespace

void barrier() { give_way(State::at_barrier); }

unsigned shuffle(unsigned mask, unsigned value, int distance) {
  if (mask != 0xffffffff) fault("a shuffle names only some lanes");
  Fiber& fiber = fibers[threadIdx.x];
  fiber.offered = value;
  fiber.distance = distance % warp;
  give_way(State::at_shuffle);
  return fiber.received;
}

void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  static unsigned launches = 0;
  const Order how = order == Order::rotating ? static_cast<Order>(launches++ % 3) : order;
  current_kernel = &kernel;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  const std::vector<unsigned> warps = sequence(blockDim.x / warp, how);
  const std::vector<unsigned> lanes = sequence(warp, how);
  char* shared = reinterpret_cast<char*>(mantissa::detail::cuda::shared_pool);
  char* guard = shared + config.dynamicSmemBytes;

  for (const unsigned block : sequence(gridDim.x, how)) {
    blockIdx = {block, 0, 0};
    std::memset(shared, 0xff, config.dynamicSmemBytes + shared_guard);
    ASAN_POISON_MEMORY_REGION(guard, shared_guard);
    run_block(warps, lanes);
    ASAN_UNPOISON_MEMORY_REGION(guard, shared_guard);
    if (std::count(guard, guard + shared_guard, '\xff') != shared_guard) fault("a kernel overran its shared memory");
  }
}

}  // namespace emulator
