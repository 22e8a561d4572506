// A program as text.
#include <map>

#include "../elementwise.h"
#include "../message.h"
#include "code.h"

namespace mantissa::detail {
namespace {

std::string name_of(const Instruction& instruction) {
  auto first = [](const std::vector<Value>& list) { return list.empty() ? nullptr : if_defined(list[0].view); };
  const Array* operands[] = {first(instruction.out), first(instruction.in)};
  Call call = instruction.call;
  call.out = {operands, 1};
  call.in = {operands + 1, 1};
  return kernel_name(call);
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
