# The compiler's flags, and the functions that the rules are written with.

ifneq ($(filter x86_64%,$(shell $(CXX) $(CXXFLAGS) -dumpmachine)),)
ISAS ?= baseline avx2 avx512
else
ISAS ?= baseline
endif
ISA_FLAGS_avx2 := -mavx2 -mfma -mf16c
ISA_FLAGS_avx512 := $(ISA_FLAGS_avx2) -mavx512f -mavx512dq -mavx512bw -mavx512vl

OPENMP ?= $(shell printf '\043include <omp.h>\nint main() { return omp_get_max_threads(); }' | \
  $(CXX) -fopenmp -x c++ - -o /dev/null 2>/dev/null && echo 1)
THREAD_FLAGS := -pthread $(if $(filter 1,$(OPENMP)),-fopenmp)
IS_CLANG := $(findstring clang,$(shell $(CXX) --version))
# A sanitizer keeps loops from being vectorised, and clang would warn of each.
SANITIZE_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer) \
  $(if $(and $(SANITIZE),$(IS_CLANG)),-Wno-pass-failed) \
  $(if $(findstring address,$(SANITIZE))$(findstring thread,$(SANITIZE)),-DMANTISSA_SANITIZED)

# Without contraction, a * b + c rounds the same way wherever it is written. Kernels ask for FMA by name.
# The overflow checks need inf and NaN, so a host's -ffast-math is undone.
FLAGS := -std=c++20 -iquote . $(OPT) -fPIC -fno-semantic-interposition -fopenmp-simd $(THREAD_FLAGS) \
  -Wall -Wextra -Wshadow $(if $(WERROR),-Werror) $(SANITIZE_FLAGS) \
  $(ISAS:%=-DMANTISSA_WITH_%) $(CXXFLAGS) -fno-fast-math -ffp-contract=off
LIBS := $(THREAD_FLAGS) $(SANITIZE_FLAGS) $(LDFLAGS)
# GCC 12 warns about the deliberately undefined values in its own AVX-512 headers.
AVX512_QUIET := $(if $(IS_CLANG),,-Wno-uninitialized -Wno-maybe-uninitialized)
simd_flags = $(ISA_FLAGS_$(1)) -DMANTISSA_SIMD=$(1) -DEigen=mantissa_eigen_$(1) -DNDEBUG \
  -isystem "$$(cat $(DEPS)/eigen.path)" -Wno-ignored-attributes $(if $(filter avx512,$(1)),$(AVX512_QUIET))
LINALG_FLAGS = -DEigen=mantissa_eigen_linalg -DEIGEN_DONT_PARALLELIZE -DNDEBUG -isystem "$$(cat $(DEPS)/eigen.path)"

# After the system's own folders, because these may be among them.
JSON_FLAGS = -idirafter "$$(cat $(DEPS)/json.path)/.."
ZLIB_FLAGS = -idirafter "$$(cat $(DEPS)/zlib.path)"
ZLIB_LIBS = -L"$$(cat $(DEPS)/zlib.path)/../lib" -lz

# Objects depend on these files, which are rewritten only when the compiler or its flags change.
stamp = $(shell mkdir -p $(BUILD); echo '$(2)' | cmp -s - $(BUILD)/$(1) || echo '$(2)' >$(BUILD)/$(1))$(BUILD)/$(1)
STAMP := $(call stamp,flags,$(CXX) $(FLAGS) $(LDFLAGS))

# Each folder is compiled as one unit, so names in it must differ even in unnamed namespaces. See tools/units.
units = $(shell tools/units $(BUILD)/units $(sort $(1)))
objects = $(patsubst %,$(BUILD)/obj/%.o,$(basename $(1)))

say = @mkdir -p $(@D) && echo "  $(1) $@"
Q := $(if $(V),,@)

define link
$(call say,LD )
$(Q)$(CXX) $^ $(LIBS) $(if $(filter $(SUPPORT),$^),$(ZLIB_LIBS)) -o $@
endef
