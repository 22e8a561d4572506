// Rows for the ops that only move values.
#include "op_table.h"

namespace {

int64_t whole(double value) { return static_cast<int64_t>(value); }

void add_views(std::vector<OpRow>& table) {
  const auto cubes = each({{2, 3, 4}, {3, 4, 0}, {5, 7, 3}, {40, 30, 33}});
  auto add = [&](const std::string& name, const auto& op, const auto& reference, const std::vector<BadCall>& bad) {
    table.push_back({name, op, reference, cubes, Gives::same, bad});
  };
#define S(axis) x[0].shape[axis]
  add("reshape", OP(reshape(x[0], {x[0].size(1), -1})), IS(Reference{{S(1), S(0) * S(2)}, x[0].data}),
      {BAD(reshape(ones({2, 3}), {4, -1}), "6 elements", "[4, -1]"), BAD(reshape(ones({4}), {-1, -1}), "only one"),
       BAD(reshape(ones({0}), {0, -1}), "any size"), BAD(reshape(ones({4}), {-2, -2}), "negative")});
  add("flatten", OP(flatten(x[0], 1)), IS(Reference{{S(0), S(1) * S(2)}, x[0].data}),
      {BAD(flatten(ones({2, 2}), 1, 0), "after")});
  add("unsqueeze", OP(unsqueeze(x[0], -2)), IS(Reference{{S(0), S(1), 1, S(2)}, x[0].data}),
      {BAD(unsqueeze(ones({2}), 2), "axis 2")});
  table.push_back({"squeeze",
                   OP(squeeze(x[0], 1)),
                   IS(Reference{{S(0), S(2)}, x[0].data}),
                   each({{2, 1, 3}, {0, 1, 1}, {300, 1, 200}}),
                   Gives::same,
                   {BAD(squeeze(ones({2}), 0), "size 1")}});
  add("transpose", OP(transpose(x[0], 0, -1)), AT(Shape({S(2), S(1), S(0)}), x[0]({i[2], i[1], i[0]})),
      {BAD(transpose(ones({2}), 0, 1), "axis 1")});
  add("permute", OP(permute(x[0], {2, 0, -2})), AT(Shape({S(2), S(0), S(1)}), x[0]({i[1], i[2], i[0]})),
      {BAD(permute(ones({2, 2}), {0, 0}), "twice"), BAD(permute(ones({2, 2}), {0}), "every axis")});
  table.push_back({"expand",
                   OP(expand(x[0], {2, -1, 3})),
                   AT(Shape({2, S(0), 3}), x[0](i)),
                   each({{3, 1}, {0, 1}, {1, 3}, {9001, 1}}),
                   Gives::same,
                   {BAD(expand(ones({2}), {3}), "f32[2]", "[3]"), BAD(expand(ones({2}), {-1, 2}), "negative")}});
  add("slice", OP(slice(x[0], 1, 1, 1000, 2)), AT(with(x[0].shape, 1, S(1) / 2), x[0](with(i, 1, 1 + 2 * i[1]))),
      {BAD(slice(ones({2}), 0, 0, 2, 0), "step")});
  add("slice from the end", OP(slice(x[0], 0, -2, -1)), AT(with(x[0].shape, 0, 1), x[0](with(i, 0, S(0) - 2))),
      {BAD(slice(ones({}), 0, 0), "0-d")});
  add("select", OP(select(x[0], 1, -2)), AT(Shape({S(0), S(2)}), x[0]({i[0], S(1) - 2, i[1]})),
      {BAD(ones({2})[2], "index 2", "size 2"), BAD(ones({2})[-3], "index -3")});
  add("split", OP(split(x[0], 2, 1).at(1)),
      AT(with(x[0].shape, 1, std::min<int64_t>(2, S(1) - 2)), x[0](with(i, 1, 2 + i[1]))),
      {BAD(split(ones({3}), 0), "positive"), BAD(split(ones({3}), {1, 1}), "add up to 2"),
       BAD(split(ones({3}), {2, 2}), "size 2")});
  add("clone", OP(clone(x[0])), IS(x[0]), {BAD(clone(Tensor()), "undefined")});
  add("pad", OP(pad(x[0], {1, 2, 0, 1}, 1)),
      AT(Shape({S(0), S(1) + 1, S(2) + 3}), i[1] < S(1) && i[2] >= 1 && i[2] <= S(2) ? x[0](with(i, 2, i[2] - 1)) : 1),
      {BAD(pad(ones({2}), {1}), "two widths"), BAD(pad(ones({2}), {1, -1}), "-1"),
       BAD(pad(ones({2}, DType::u8), {1, 1}, 0.5), "0.5")});
  add("tril", OP(tril(x[0], 1)), AT(x[0].shape, i[2] - i[1] <= 1 ? x[0](i) : 0), {BAD(tril(ones({2})), "two axes")});
  add("triu", OP(triu(x[0], -1)), AT(x[0].shape, i[2] - i[1] >= -1 ? x[0](i) : 0), {BAD(triu(ones({2})), "two axes")});
}

/// x[0] plus those of x[2] whose index, in x[1], sends them to `i` along axis 1.
double scattered_sum(const References& x, const Index& i) {
  double sum = x[0](i);
  if (i[0] >= x[1].shape[0] || i[2] >= x[1].shape[2]) return sum;
  for (int64_t m = 0; m < x[1].shape[1]; ++m) sum += whole(x[1](with(i, 1, m))) == i[1] ? x[2](with(i, 1, m)) : 0;
  return sum;
}

void add_indexing(std::vector<OpRow>& table) {
  const Tensor three = full({1}, 3, DType::i64);
  table.push_back(
      {"concat",
       OP(concat({x[0], x[1], x[0]}, -1)),
       AT(with(x[0].shape, 1, 2 * S(1) + x[1].shape[1]), i[1] < S(1) ? x[0](i)
                                                         : i[1] < S(1) + x[1].shape[1]
                                                             ? x[1]({i[0], i[1] - S(1)})
                                                             : x[0]({i[0], i[1] - S(1) - x[1].shape[1]})),
       {{in({2, 3}), in({2, 1})}, {in({2, 0}), in({2, 2})}, {in({0, 1}), in({0, 2})}, {in({301, 130}), in({301, 7})}},
       Gives::same,
       {BAD(concat({}), "at least one"), BAD(concat({ones({2, 3}), ones({2, 4})}), "f32[2, 3]", "f32[2, 4]")}});
  table.push_back(
      {"stack",
       OP(stack(x, 1)),
       AT(Shape({S(0), 2, S(1)}), x[i[1]]({i[0], i[2]})),
       {{in({2, 3}), in({2, 3})}, {in({0, 1}), in({0, 1})}, {in({301, 130}), in({301, 130})}},
       Gives::same,
       {BAD(stack({ones({2}), ones({3})}), "f32[2]", "f32[3]"), BAD(stack({ones({2}), ones({})}, 1), "f32[]")}});
  table.push_back(
      {"gather",
       OP(gather(x[0], 1, x[1])),
       AT(x[1].shape, x[0](with(i, 1, whole(x[1](i))))),
       {{in({2, 3, 2}), in({2, 5, 2}, 3)},
        {in({3, 2, 3}), in({2, 1, 2}, 2)},
        {in({2, 3, 2}), in({2, 0, 2}, 3)},
        {in({30, 9, 130}), in({30, 11, 130}, 9)}},
       Gives::same,
       {BAD(gather(ones({3}), 0, three), "index 3", "size 3"), BAD(gather(ones({3}), 0, -three), "index -3"),
        BAD(gather(ones({3}), 0, ones({1})), "integers"), BAD(gather(ones({3, 3}), 0, three), "as many axes")}});
  table.push_back({"index_select",
                   OP(index_select(x[0], 1, x[1])),
                   AT(with(x[0].shape, 1, x[1].shape[0]), x[0](with(i, 1, whole(x[1]({i[1]}))))),
                   {{in({2, 3, 2}), in({5}, 3)},
                    {in({2, 3, 1}), in({0}, 3)},
                    {in({0, 3, 2}), in({2}, 3)},
                    {in({3, 20, 300}), in({50}, 20)}},
                   Gives::same,
                   {BAD(index_select(ones({3}), 0, three), "index 3"),
                    BAD(index_select(ones({4}), 0, unsqueeze(three, 0)), "list")}});
  table.push_back({"scatter_add",
                   OP(scatter_add(x[0], 1, x[1], x[2])),
                   AT(x[0].shape, scattered_sum(x, i)),
                   {{in({2, 3, 2}), in({2, 4, 2}, 3), in({2, 4, 2})},
                    {in({3, 2, 2}), in({2, 3, 1}, 2), in({2, 4, 2})},
                    {in({2, 3, 2}), in({2, 0, 2}, 3), in({2, 0, 2})},
                    {in({20, 5, 300}), in({20, 7, 300}, 5), in({20, 7, 300})}},
                   Gives::same,
                   {BAD(scatter_add(ones({3}), 0, three, ones({1})), "index 3"),
                    BAD(scatter_add(ones({4}), 0, three, ones({0})), "larger")}});
  table.push_back({"one_hot",
                   OP(one_hot(x[0], 5)),
                   AT(Shape({S(0), 5}), whole(x[0]({i[0]})) == i[1]),
                   {{in({3}, 5)}, {in({0}, 5)}, {in({40001}, 5)}},
                   Gives::index,
                   {BAD(one_hot(three, 3), "index 3"), BAD(one_hot(three, -1), "negative")}});
}

}  // namespace

void add_layout_rows(std::vector<OpRow>& table) {
  add_views(table);
  add_indexing(table);
}
