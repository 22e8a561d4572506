// A program as text.
#include <map>

#include "../elementwise.h"
#include "../message.h"
#include "code.h"

namespace mantissa::detail {
namespace {

std::string name_of(const Instruction& instruction) {
  const Call& call = instruction.call;
  auto one_of = [&](std::initializer_list<const char*> names) { return std::string(names.begin()[call.op]); };
  switch (call.kind) {
    case Kind::map: {
      const Array& from = instruction.in[0].view;
      if (static_cast<MapOp>(call.op) != MapOp::copy) return text(call.name, call.variant > 0 ? "_backward" : "");
      return !from.defined() ? "fill" : from.dtype() == instruction.out[0].view.dtype() ? "copy" : "cast";
    }
    case Kind::reduce: return one_of({call.scalars[0] == 1 ? "sum" : "mean", "max", "min", "argmax", "argmin"});
    case Kind::matmul: return one_of({"matmul", "matmul_tf32", "matmul_fp8"});
    case Kind::convolve: return one_of({"conv2d_backward_input", "conv2d_backward_weight", "conv2d"});
    case Kind::pool: return call.name + one_of({"", "", "_backward"});
    case Kind::normalize: return text(call.name, call.variant == 1 ? "_backward" : "");
    case Kind::attend: return one_of({"attention", "attention_backward"});
    case Kind::rows:
      return one_of({"softmax", "log_softmax", "softmax_backward", "log_softmax_backward", "cross_entropy",
                     "cross_entropy_backward", "cumsum"});
    case Kind::index: return one_of({"gather", "scatter_add"});
    case Kind::random: return one_of({"rand", "randn", "randint", "dropout_mask"});
    case Kind::update: return one_of({"sgd", "adam", "adamw", "assign"});
    case Kind::rescale: return instruction.in[0].view.defined() ? "rescale_gradients" : "gradient_norm";
    case Kind::require: return "require";
    default: return call.name;
  }
}

}  // namespace

std::string to_string(const Code& code) {
  std::string lines;
  std::map<std::size_t, std::size_t> numbers;
  auto name = [&](const Value& value) -> std::string {
    return value.view.defined() ? text("%", numbers.emplace(value.buffer, numbers.size()).first->second) : "";
  };
  auto declare = [&](const Value& value, bool /*is_written*/) {
    const Home home = code.buffers[value.buffer].home;
    if (numbers.contains(value.buffer) || (home != Home::input && home != Home::outside)) return;
    lines += text(name(value), ": ", value.view.dtype(), code.buffers[value.buffer].shape, " = ",
                  home == Home::input ? text("input ", value.buffer) : "state", "\n");
  };

  for (const Instruction& now : code.instructions) for_each_operand(now, declare);
  for (const Value& result : code.results) {
    if (result.view.defined()) declare(result, false);
  }
  for (const Instruction& now : code.instructions) {
    std::string arguments;
    if (now.call.kind == Kind::map) {
      for (std::size_t slot = 0; slot < slot_count; ++slot) {
        if (!(map_table[now.call.op].slots[now.call.variant] >> slot & 1)) continue;
        arguments += text(arguments.empty() ? "" : ", ",
                          now.in[slot].view.defined() ? name(now.in[slot]) : text(now.call.scalars[slot]));
      }
    } else {
      arguments = listed(now.in, name);
    }
    const std::string made = listed(now.out, [&](const Value& value) -> std::string {
      if (!value.view.defined()) return "";
      if (code.buffers[value.buffer].home == Home::outside) return name(value);
      const bool is_one_matrix = now.call.kind == Kind::matmul && value.view.shape()[0] == 1;
      return text(name(value), ": ", is_one_matrix ? value.view.selected(0, 0) : value.view);
    });
    lines += text(now.fused ? "  + " : "", made, made.empty() ? "" : " = ", name_of(now), "(", arguments, ")\n");
  }
  lines += text("return ", listed(code.results, name), "\n");
  return code.workspace_bytes > 0 ? text(lines, "workspace: ", code.workspace_bytes, " bytes\n") : lines;
}

}  // namespace mantissa::detail
