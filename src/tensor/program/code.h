// A recorded program as plain data: kernel calls, and the buffers that they read and write.
#pragma once

#include "../backend.h"

namespace mantissa::detail {

/// Where a buffer's memory is while the program runs.
enum class Home : std::uint8_t {
  workspace,    ///< a temporary, at `offset` in memory that is reused
  outside,      ///< storage that someone else owns: a weight, a moment, a constant
  input,        ///< an argument of the call, or the tensor that a variable holds at the call
  nowhere,      ///< a value that passes between the calls of a fused group, or one that is not used at all
  weight_cast,  ///< the cast that a weight remembers, and that any update in the program keeps up to date
};

struct Buffer {
  Home home = Home::workspace;
  std::shared_ptr<Storage> stand_in = {};  // what the program's arrays are views of; it owns no memory
  std::weak_ptr<Storage> original = {};
  std::uint64_t revision = 0;  // of the original
  std::int64_t offset = 0;
  Shape shape = {};  // for the listing
  bool is_exposed = false;
};

/// An operand. An absent one has no view.
struct Value {
  Array view = {};
  std::size_t buffer = 0;
};

struct Instruction {
  Call call;  // without its operands
  std::vector<Value> out, in;
  bool fused = false;                                  // it runs in the same pass as the instruction before it
  std::int64_t scratch_bytes = 0, scratch_offset = 0;  // the working memory of the group that it starts, on a GPU
};

/// The buffers of a weight and of its remembered cast.
struct WeightCast {
  std::size_t weight, cast;
  DType weight_dtype, cast_dtype;
  bool is_read_only = false;
};

struct Code {
  Device device;
  std::vector<Buffer> buffers;
  std::vector<std::size_t>
      inputs;  // their buffers: the arguments, and then the state that is carried from call to call
  std::vector<Instruction> instructions;
  std::vector<Value> results;
  std::vector<WeightCast> weight_casts;
  std::int64_t workspace_bytes = 0;
};

/// Calls `visit(value, is_written)` for each operand that is present.
template <class SomeInstruction, class Visit>
void for_each_operand(SomeInstruction& instruction, const Visit& visit) {
  for (auto* list : {&instruction.in, &instruction.out}) {
    for (auto& value : *list) {
      if (value.view.defined()) visit(value, list == &instruction.out);
    }
  }
}

// The passes, in their order. None changes a bit of any result.

/// Reads the earlier result of a call that is repeated, and the source of a copy that changes nothing.
void drop_repeats(Code& code);
/// Lets the update write each weight's 16-bit copy for the next step, in place of a cast at the start of this one.
/// A weight that the program only reads keeps its copy too.
void keep_weight_casts(Code& code);
/// Lets kernels read 16 bits in place of their cast to f32, and write the cast of their result.
void absorb_casts(Code& code);
/// Drops the calls that no result, no outside state and no check depends on.
void drop_dead(Code& code);
/// Lets a batch norm take in the residual sum and the ReLU after it, and its backward the gradient of that ReLU.
void absorb_activations(Code& code);
/// On a GPU, lets the quantisation to FP8 take in the maps that make its operand.
void absorb_quantized_maps(Code& code);
/// Leaves images channels-last between the kernels that work that way.
void choose_layouts(Code& code);
/// On a GPU, pads the rows of the temporaries that a product would otherwise have to copy.
void pad_rows(Code& code);
/// Joins calls into groups that make one pass over memory.
void fuse(Code& code);
/// Places the temporaries and the scratch in the workspace, such that those which are alive together do not overlap.
void plan_memory(Code& code);

std::string to_string(const Code& code);

/// When a buffer is used, counted in instructions. A result lasts beyond them all.
struct Lifetime {
  std::size_t first = SIZE_MAX, last = 0;
  std::size_t writes = 0, first_write = SIZE_MAX, last_write = 0;
};
std::vector<Lifetime> lifetimes(const Code& code);

/// Whether a buffer is a temporary that is written once, by a call that fills it, and is no result of the program.
bool is_written_once(const Code& code, const Lifetime& life, const Value& written);
/// Whether the instruction is a copy or a cast of an array.
bool is_copy(const Instruction& instruction);

/// Takes out the instructions that are marked.
void erase_instructions(Code& code, const std::vector<bool>& marks);
/// Whether an instruction is this variant of an elementwise op.
bool is_map_of(const Instruction& instruction, MapOp op, int variant = 0);

/// Whether two buffers could share memory. An input may be a view of another, or of outside state.
bool may_overlap(const Code& code, std::size_t a, std::size_t b);

/// The instructions that write memory which a buffer may share with other buffers, as `may_overlap` sees it.
class SharedWrites {
 public:
  /// Writes must be added in the order of their instructions.
  void add(std::size_t at, const Buffer& written);
  /// Whether an instruction from `first` to `last` may change the buffer by writing another.
  bool may_change(const Buffer& buffer, std::size_t first, std::size_t last) const;

 private:
  std::vector<std::size_t> of_inputs_, of_outside_, of_exposed_;
};

}  // namespace mantissa::detail
