// Each pass over a recorded program, alone.
#include "autograd/tape.h"
#include "support/testing.h"
#include "tensor/program/program.h"

namespace {

using detail::Code;

/// The program of a function of one f32[4, 4], as it was recorded.
Code recorded(const std::function<Tensor(const Tensor&)>& function) {
  const Tensor given = ones({4, 4});
  detail::Recorder recording({});
  {
    const detail::Scoped records(detail::recorder(), &recording);
    recording.add_result(detail::array_of(function(detail::wrap(recording.input(detail::array_of(given))))));
  }
  recording.release();
  return detail::Program(std::move(recording)).as_recorded();
}

/// The names of its calls, with "+" before those that are fused.
std::string calls(const Code& code) {
  std::string names;
  for (const detail::Instruction& now : code.instructions)
    names += (now.fused ? "+" : names.empty() ? "" : " ") + std::string(now.call.name);
  return names;
}

Code after(void (*pass)(Code&), const std::function<Tensor(const Tensor&)>& function) {
  Code code = recorded(function);
  pass(code);
  return code;
}

}  // namespace

TEST_CASE("passes: dead work goes, but not writes to state, nor checks") {
  const Tensor state = zeros({4, 4});
  const Tensor index = zeros({1}, DType::i64);
  CHECK_EQ(calls(after(detail::drop_dead,
                       [&](const Tensor& x) {
                         exp(sin(x));
                         state += cos(x);
                         tanh(index_select(x, 0, index));
                         return abs(x);
                       })),
           "cos add index_select abs");
}

TEST_CASE("passes: a cast is repeated only if its source has changed") {
  auto casts_read = [](bool writes) {
    const Code code = after(detail::drop_repeats, [&](const Tensor& x) {
      const Tensor y = sin(x);
      const Tensor first = y.to(DType::f16);
      if (writes) y.fill_(2);
      return first * y.to(DType::f16);
    });
    const auto& operands = code.instructions.back().in;
    return operands[0].buffer == operands[1].buffer ? 1 : 2;
  };
  CHECK_EQ(casts_read(false), 1);
  CHECK_EQ(casts_read(true), 2);
}

TEST_CASE("passes: maps fuse with what makes their inputs, element for element") {
  CHECK_EQ(calls(after(detail::fuse, [](const Tensor& x) { return exp(sin(x).to(DType::bf16)) * x; })),
           "sin+copy+exp+copy+mul");
  CHECK_EQ(calls(after(detail::fuse, [](const Tensor& x) { return exp(transpose(sin(x), 0, 1)); })), "sin exp");
  CHECK_EQ(calls(after(detail::fuse, [](const Tensor& x) { return x * sin(x[0]); })), "sin mul");
  CHECK_EQ(calls(after(detail::fuse,
                       [](const Tensor& x) {
                         const Tensor y = matmul(x, x);
                         const Tensor total = sum(x);
                         return relu(y) / total;
                       })),
           "matmul+relu reduce div");
  CHECK_EQ(calls(after(detail::fuse, [](const Tensor& x) { return x += matmul(x, x); })), "matmul add");
}

TEST_CASE("passes: temporaries share memory unless they are alive together") {
  auto squared = [](const Tensor& x) { return matmul(x, x); };
  CHECK_EQ(after(detail::plan_memory, [&](const Tensor& x) { return squared(squared(squared(squared(x)))); })
               .workspace_bytes,
           2 * 64);
  CHECK_EQ(after(detail::plan_memory, [&](const Tensor& x) { return exp(cos(sin(x))); }).workspace_bytes, 64);
  CHECK_EQ(after(detail::plan_memory, [&](const Tensor& x) { return exp(transpose(sin(x), 0, 1)); }).workspace_bytes,
           2 * 64);
}
