"""The rows of the benchmark of single ops. Each is an op, its tensors, and its numbers.

A tensor is `f32[2,3]`, or with a `T` after it the transpose of that, and holds values from 0.1 to 0.9. `bool[2,3]`
holds truths, and `<7[2,3]` integers below 7.
"""

X, LONG, SHORT, TRUTHS = "f32[1024,1024]", "f32[16,65536]", "f32[131072,8]", "bool[1024,1024]"
IMAGES, CHANNELS = "f32[8,64,56,56]", "f32[64] f32[64]"

REAL = """reciprocal sqrt rsqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh erf sigmoid softplus
silu gelu gelu_tanh"""
PLAIN = "neg abs square sign floor ceil round relu leaky_relu clamp isnan isinf isfinite clone tril triu pad dropout"
BINARY = """add sub mul div maximum minimum eq ne lt le gt ge mse_loss l1_loss binary_cross_entropy_with_logits"""
REDUCTIONS = "sum mean max min argmax argmin norm logsumexp var"


def each(names: str, *arguments: str) -> list[str]:
    return [f"{name} {given}" for name in names.split() for given in arguments]


ROWS = [
    *each(REAL, X, "f64[1024,1024]"),
    *each(PLAIN, X),
    *each(BINARY, f"{X} {X}"),
    *each("add mul", f"{X} f32[1024]", f"{X} f32[1024,1]", f"{X} {X}T", "bf16[1024,1024] bf16[1024,1024]"),
    *each("pow atan2", f"{X} {X}", "f64[1024,1024] f64[1024,1024]"),
    *each("pow_number", f"{X} 2", f"{X} 3", f"{X} 0.5", f"{X} 1.7"),
    *each("logical_and logical_or logical_xor", f"{TRUTHS} {TRUTHS}"),
    *each("logical_not", TRUTHS),
    *each("where", f"{TRUTHS} {X} {X}"),
    *each("to", f"{X} bf16[1]", "bf16[1024,1024] f32[1]", f"{X} f64[1]", "f64[1024,1024] bf16[1]"),
    *each(REDUCTIONS, X, f"{X} 0", f"{X} 1", f"{SHORT} 1"),
    *each("any all", TRUTHS, f"{TRUTHS} 1"),
    *each("softmax log_softmax cumsum", f"{X} 0", f"{X} 1", f"{SHORT} 1"),
    *each("topk", f"{X} 10", f"{LONG} 50", f"{X} 512"),
    *each("clone reshape flatten", f"{X}T"),
    *each("permute", IMAGES),
    *each("transpose", X),
    *each("squeeze unsqueeze", "f32[1,1024,1024] 0"),
    *each("expand", "f32[1,1024] 1024"),
    *each("slice select split", f"{X} 512"),
    *each("concat stack", f"{X} {X} 0", f"{X} {X} 1"),
    *each("gather", f"{X} <1024[1024,1024] 0", f"{X} <1024[1024,1024] 1"),
    *each("scatter_add", f"{X} <1024[1024,1024] {X} 0", f"{X} <1024[1024,1024] {X} 1"),
    *each("index_select", f"{X} <1024[1024] 0", f"{X} <1024[1024] 1"),
    *each("one_hot", "<1000[1024] 1000"),
    *each("embedding", "<8192[8,256] f32[8192,256]"),
    *each("matmul", "f32[512,512] f32[512,512]", "f32[64,64,64] f32[64,64,64]", f"{X} f32[1024]", f"f32[1024] {X}"),
    *each("linear", "f32[256,768] f32[768,768] f32[768]", f"f32[4,1024] {X} f32[1024]"),
    *each("cross_entropy", f"{X} <1024[1024]", f"{SHORT} <8[131072]"),
    *each("layer_norm", f"{X} f32[1024] f32[1024]"),
    *each("rms_norm", f"{X} f32[1024]"),
    *each("batch_norm", f"{IMAGES} {CHANNELS}", f"{X} f32[1024] f32[1024]"),
    *each(
        "conv2d",
        f"{IMAGES} f32[64,64,3,3] f32[64] 1 1",
        f"{IMAGES} f32[128,64,1,1] f32[128] 1 1",
        f"{IMAGES} f32[64,1,3,3] f32[64] 1 64",
        "f32[8,512,7,7] f32[512,512,3,3] f32[512] 1 1",
        "f32[4,3,224,224] f32[64,3,7,7] f32[64] 2 1",
    ),
    *each("max_pool2d avg_pool2d", f"{IMAGES} 2", f"{IMAGES} 3", "f32[8,3,224,224] 2"),
    *each("attention", " ".join(["f32[2,12,256,64]"] * 3), " ".join(["f32[1,4,1024,64]"] * 3)),
    *each("log2 lgamma log_sigmoid diagonal", X),
    *each("huber_loss kl_div", f"{X} {X}"),
    *each("prod cumprod flip roll sort argsort", f"{X} 1"),
    *each("einsum", "f32[64,64,64] f32[64,64,64]"),
    *each("conv1d", "f32[8,64,1024] f32[64,64,5] f32[64]"),
    *each("conv_transpose2d", "f32[8,64,28,28] f32[64,32,4,4] f32[32]"),
    *each("group_norm", f"{IMAGES} {CHANNELS}"),
    *each("interpolate", f"{IMAGES} 0", f"{IMAGES} 1"),
    *each("adaptive_avg_pool2d", f"{IMAGES} 1", f"{IMAGES} 5"),
    *each("rotary", "f32[2,12,256,64]"),
    *each("jacobian hessian", "f32[64]"),
    *each("jvp", "f32[4096] f32[4096]"),
    *each("cholesky inv slogdet eigh qr svd", "f64[256,256]"),
    *each("solve solve_triangular", "f64[256,256] f64[256,256]"),
    *each("rand randn", X, "f64[1024,1024]"),
    *each("randint", X),
    *each("randperm", "1000000"),
    *each("multinomial", f"{LONG} 1"),
]
