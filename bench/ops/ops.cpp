// Times single ops on one thread, for ops.py. Each line of the input is an op and its arguments, as that file describes
// them, and the answer is the microseconds of its forward and its backward, or 0 where it has none.
#include <mantissa.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <map>
#include <sstream>

using namespace mantissa;
using std::int64_t;

namespace {

/// The tensors and the numbers of a line, each in their order.
struct Arguments {
  std::vector<Tensor> tensors;
  std::vector<double> numbers;

  const Tensor& operator[](std::size_t i) const { return tensors.at(i); }
  int64_t whole(std::size_t i) const { return static_cast<int64_t>(numbers.at(i)); }
  Axes axes() const { return numbers.empty() ? Axes() : Axes(whole(0)); }
};
using Op = std::function<Tensor(const Arguments&)>;

#define OP(name, ...)                                               \
  {                                                                 \
#name, [](const Arguments& x) -> Tensor { return __VA_ARGS__; } \
  }
#define UNARY(name) OP(name, name(x[0]))
#define BINARY(name) OP(name, name(x[0], x[1]))
#define REDUCTION(name) OP(name, name(x[0], x.axes()))
#define ALONG(name) OP(name, name(x[0], x.whole(0)))

/// A matrix whose diagonal outweighs the rest.
Tensor dominant(const Tensor& x) { return x + x.size(-1) * eye(x.size(-1), x.dtype()); }

std::map<std::string, Op> all_ops() {
  // clang-format off
  return {
    UNARY(neg), UNARY(abs), UNARY(square), UNARY(sign), UNARY(floor), UNARY(ceil), UNARY(round), UNARY(reciprocal),
    UNARY(sqrt), UNARY(rsqrt), UNARY(exp), UNARY(expm1), UNARY(log), UNARY(log1p), UNARY(sin), UNARY(cos), UNARY(tan),
    UNARY(asin), UNARY(acos), UNARY(atan), UNARY(sinh), UNARY(cosh), UNARY(tanh), UNARY(erf), UNARY(sigmoid),
    UNARY(softplus), UNARY(relu), UNARY(leaky_relu), UNARY(silu), UNARY(gelu), UNARY(gelu_tanh), UNARY(isnan),
    UNARY(isinf), UNARY(isfinite), UNARY(logical_not), UNARY(clone), UNARY(tril), UNARY(triu), UNARY(flatten),
    BINARY(add), BINARY(sub), BINARY(mul), BINARY(div), BINARY(pow), BINARY(atan2), BINARY(maximum), BINARY(minimum),
    BINARY(eq), BINARY(ne), BINARY(lt), BINARY(le), BINARY(gt), BINARY(ge), BINARY(logical_and), BINARY(logical_or),
    BINARY(logical_xor), BINARY(matmul), BINARY(mse_loss), BINARY(l1_loss), BINARY(binary_cross_entropy_with_logits),
    BINARY(cross_entropy), BINARY(embedding), BINARY(rms_norm), REDUCTION(sum), REDUCTION(mean), REDUCTION(max),
    REDUCTION(min), REDUCTION(argmax), REDUCTION(argmin), REDUCTION(any), REDUCTION(all), REDUCTION(logsumexp),
    REDUCTION(var), ALONG(softmax), ALONG(log_softmax), ALONG(cumsum), ALONG(one_hot), ALONG(squeeze),
    ALONG(unsqueeze),
    OP(pow_number, pow(x[0], x.numbers.at(0))),
    OP(clamp, clamp(x[0], 0.3, 0.6)),
    OP(where, where(x[0], x[1], x[2])),
    OP(norm, norm(x[0], 2, x.axes())),
    OP(topk, topk(x[0], x.whole(0)).values),
    OP(reshape, reshape(x[0], {-1})),
    OP(transpose, transpose(x[0], 0, 1)),
    OP(permute, clone(permute(x[0], {0, 2, 3, 1}))),
    OP(expand, expand(x[0], {x.whole(0), x[0].size(1)})),
    OP(slice, slice(x[0], 1, 0, x.whole(0))),
    OP(select, select(x[0], 0, x.whole(0))),
    OP(split, split(x[0], x.whole(0))[0]),
    OP(concat, concat(x.tensors, x.whole(0))),
    OP(stack, stack(x.tensors, x.whole(0))),
    OP(pad, pad(x[0], {1, 1, 1, 1})),
    OP(to, x[0].to(x[1].dtype())),
    OP(gather, gather(x[0], x.whole(0), x[1])),
    OP(index_select, index_select(x[0], x.whole(0), x[1])),
    OP(scatter_add, scatter_add(x[0], x.whole(0), x[1], x[2])),
    OP(linear, linear(x[0], x[1], x[2])),
    OP(conv2d, conv2d(x[0], x[1], x[2], {.stride = x.whole(0), .padding = x[1].size(2) / 2, .groups = x.whole(1)})),
    OP(max_pool2d, max_pool2d(x[0], x.whole(0), {.stride = 2})),
    OP(avg_pool2d, avg_pool2d(x[0], x.whole(0), {.stride = 2})),
    OP(layer_norm, layer_norm(x[0], x[1], x[2])),
    OP(batch_norm, batch_norm(x[0], {}, {}, x[1], x[2], {.training = true})),
    OP(dropout, dropout(x[0], 0.1)),
    OP(attention, attention(x[0], x[1], x[2], {.causal = true})),
    UNARY(log2), UNARY(lgamma), UNARY(log_sigmoid), UNARY(diagonal), BINARY(huber_loss), BINARY(kl_div), REDUCTION(prod),
    ALONG(cumprod), ALONG(flip), ALONG(argsort),
    OP(sort, sort(x[0], x.whole(0)).values),
    OP(roll, roll(x[0], 100, x.whole(0))),
    OP(einsum, einsum("bij,bjk->bik", x.tensors)),
    OP(conv1d, conv1d(x[0], x[1], x[2])),
    OP(conv_transpose2d, conv_transpose2d(x[0], x[1], x[2], {.stride = 2, .padding = 1})),
    OP(group_norm, group_norm(x[0], 8, x[1], x[2])),
    OP(interpolate, interpolate(x[0], 112, x.whole(0) ? Interpolation::bilinear : Interpolation::nearest)),
    OP(adaptive_avg_pool2d, adaptive_avg_pool2d(x[0], x.whole(0))),
    OP(rotary, rotary(x[0], arange(x[0].size(-2)))),
    OP(jacobian, jacobian([](const Tensor& t) { return softmax(t, 0); }, x[0])),
    OP(hessian, hessian([](const Tensor& t) { return logsumexp(t); }, x[0])),
    OP(jvp, jvp([](const Tensor& t) { return softmax(t, 0); }, x[0], x[1]).tangent),
    OP(cholesky, linalg::cholesky(dominant(x[0]))),
    OP(solve, linalg::solve(dominant(x[0]), x[1])),
    OP(solve_triangular, linalg::solve_triangular(dominant(x[0]), x[1])),
    OP(inv, linalg::inv(dominant(x[0]))),
    OP(slogdet, linalg::slogdet(x[0]).logabsdet),
    OP(eigh, linalg::eigh(x[0]).eigenvectors),
    OP(qr, linalg::qr(x[0]).q),
    OP(svd, linalg::svd(x[0]).u),
    OP(rand, rand(x[0].shape(), x[0].dtype())),
    OP(randn, randn(x[0].shape(), x[0].dtype())),
    OP(randint, randint(0, 1000, x[0].shape())),
    OP(randperm, randperm(x.whole(0))),
    OP(multinomial, multinomial(x[0], x.whole(0))),
  };
  // clang-format on
}

Tensor tensor_of(const std::string& text) {
  const std::map<std::string, DType> dtypes = {{"f64", DType::f64}, {"f32", DType::f32}, {"bf16", DType::bf16}};
  const std::size_t bracket = text.find('[');
  const std::string kind = text.substr(0, bracket);
  std::istringstream sizes(text.substr(bracket + 1));
  Shape shape;
  for (int64_t size = 0; sizes >> size; sizes.ignore()) shape.push_back(size);
  if (kind == "bool") return rand(shape) < 0.5;
  if (kind[0] == '<') return randint(0, std::stoll(kind.substr(1)), shape);
  const Tensor values = (0.1 + 0.8 * rand(shape)).to(dtypes.at(kind));
  return text.ends_with("T") ? transpose(values, -1, -2) : values;
}

double least_microseconds(const std::function<void()>& work) {
  using Clock = std::chrono::steady_clock;
  double least = 1e300;
  const auto end = Clock::now() + std::chrono::milliseconds(20);
  for (int count = 0; count < 4 || Clock::now() < end; ++count) {
    const auto start = Clock::now();
    work();
    least = std::min(least, std::chrono::duration<double, std::micro>(Clock::now() - start).count());
  }
  return least;
}

void time_line(const Op& op, std::istream& words) {
  Arguments x;
  for (std::string word; words >> word;)
    word.find('[') == std::string::npos ? x.numbers.push_back(std::stod(word)) : x.tensors.push_back(tensor_of(word));
  const double forward = least_microseconds([&] { op(x); });
  std::vector<Tensor> inputs;
  for (const Tensor& given : x.tensors) {
    if (is_floating(given.dtype())) inputs.push_back(given.requires_grad_());
  }
  const Tensor y = op(x);
  auto differentiate = [&, seed = ones(y.shape(), y.dtype())] {
    for (const Tensor& input : inputs) input.zero_grad();
    y.backward({.seed = seed, .retain_graph = true});
  };
  const double backward = y.requires_grad() ? least_microseconds(differentiate) : 0;
  std::cout << forward << ' ' << backward << '\n' << std::flush;
}

}  // namespace

int main() try {
  set_num_threads(1);
  const std::map<std::string, Op> ops = all_ops();
  for (std::string line, name; std::getline(std::cin, line);) {
    std::istringstream words(line);
    words >> name;
    time_line(ops.at(name), words);
  }
} catch (const std::exception& error) {
  std::cerr << "ops: " << error.what() << '\n';
  return 1;
}
