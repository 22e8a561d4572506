# The test program, and the runs of it under sanitizers, the emulated GPU, MPI and other platforms.

.PHONY: test test-sanitized test-cuda-emulated test-mpi test-mpi-emulated test-package test-platforms test-peers fuzz \
  emulated-gpt emulated-ops emulated-rest emulated-old-gpu emulated-training

# Tests of any GPU are in tests/cuda. Those that need the emulator, and the emulator itself, are below it.
# A cross build has no zlib for its target, so it sets SUPPORT empty, and goes without the tests of the samples' helpers.
NOT_LINKED := tests/fuzz/% tests/peers/% tests/package/% $(if $(filter 0,$(CUDA)),tests/cuda/%) \
  $(if $(SUPPORT),,tests/samples/%)
TEST_SOURCES := $(filter-out $(NOT_LINKED),$(wildcard tests/*.cpp tests/*/*.cpp)) \
  $(if $(filter emulated,$(CUDA)),$(wildcard tests/cuda/emulator/*.cpp tests/cuda/emulator/*.cu))
TEST_UNITS := $(call units,$(filter-out $(EMULATOR_SOURCES),$(TEST_SOURCES)))
TEST_OBJECTS := $(call objects,$(TEST_UNITS))
$(TEST_OBJECTS): EXTRA = $(if $(findstring /emulator,$@),,-O0) -Isrc -Itests -isystem "$$(cat $(DEPS)/doctest.path)" \
  -DMANTISSA_TESTS='"$(abspath tests)"' $(CUDA_FLAGS)
$(BUILD)/tests: LIBS += $(CUBLAS_LIBS)
$(TEST_OBJECTS): | $(DEPS)/doctest.path

$(BUILD)/tests: $(TEST_OBJECTS) $(SUPPORT) $(EMULATOR) $(LIBRARY)
	$(link)

test: all $(BUILD)/tests $(SAMPLES)
	@CXX='$(CXX)' tests/run $(BUILD)

SECONDARY := ISAS=$(if $(filter avx2,$(ISAS)),avx2,baseline)
SANITIZED := $(SECONDARY) OPT='-Og -g1' SANITIZE=address,undefined,float-cast-overflow

test-sanitized:
	$(Q)$(MAKE) BUILD=$(BUILD)/sanitized CUDA=0 $(SANITIZED) $(BUILD)/sanitized/tests
	$(BUILD)/sanitized/tests

# A GPU faults on a misaligned access, so even the quick form checks for those. ASAN=1 adds the other sanitizers.
EMULATED := $(BUILD)/emulated$(if $(ASAN),-sanitized)
EMULATED_BUILD := BUILD=$(EMULATED) CUDA=emulated $(if $(ASAN),$(SANITIZED),$(SECONDARY) OPT=-O1 SANITIZE=alignment)
test-cuda-emulated:
	$(Q)$(MAKE) $(EMULATED_BUILD) $(EMULATED)/tests $(EMULATED)/samples/gpt
	$(Q)$(MAKE) emulated-rest emulated-ops emulated-old-gpu emulated-training

emulated-gpt:
	$(Q)$(MAKE) $(EMULATED_BUILD) $(EMULATED)/samples/gpt

# The emulator has one thread, so its passes run side by side.
emulated-%: export OMP_WAIT_POLICY = passive
emulated-ops:
	$(EMULATED)/tests -tc='op table:*'
emulated-rest:
	$(EMULATED)/tests -tce='op table:*'
emulated-old-gpu:
	EMULATOR_EAGER=1 EMULATOR_CAPABILITY=75 $(EMULATED)/tests \
	  -tc='cuda:*,op table: values*,modes:*,precision:*,scaler:*,compiled step:*' -tce='*random graphs*'
emulated-training:
	tests/cuda/follows-cpu $(EMULATED)/samples/gpt $(GPT)

# Two and four ranks against one process. MPI=1 changes only one object, so this shares the build.
RANKS_UNITS := $(call units,$(wildcard tests/dist/ranks/*.cpp $(if $(EMULATOR),tests/dist/emulated/*.cpp)))
HOST := $(call objects,tests/dist/host/host.cpp)
$(call objects,$(RANKS_UNITS)) $(HOST): EXTRA = -O0 -Isrc -Itests $(CUDA_FLAGS) $(MPI_FLAGS)
$(BUILD)/ranks: $(call objects,$(RANKS_UNITS)) $(EMULATOR) $(LIBRARY)
	$(link)
$(BUILD)/host: $(HOST) $(LIBRARY)
	$(link)

test-mpi:
	$(Q)$(MAKE) MPI=1 $(BUILD)/ranks $(BUILD)/host $(BUILD)/samples/gpt $(BUILD)/samples/fashion_mnist
	@tests/dist/run $(BUILD)

test-mpi-emulated:
	$(Q)$(MAKE) $(EMULATED_BUILD) MPI=1 $(EMULATED)/ranks
	@tests/dist/run-emulated $(EMULATED)

# Programs outside the checkout, against an installed copy, the archive and a git URL.
test-package: all | $(DEPS)/eigen.path $(DEPS)/json.path
	@MAKE='$(MAKE)' CXX='$(CXX)' tests/package/run $(BUILD) $(DEPS)
	@MAKE='$(MAKE)' tests/package/choosing-cuda

test-platforms: | $(DEPS)/eigen.path $(DEPS)/json.path $(DEPS)/doctest.path
	@MAKE='$(MAKE)' tests/platforms $(BUILD) $(PLATFORMS)

# Formats, files and pretrained models, against the Python libraries that `make peers` installs.
$(BUILD)/obj/tests/peers/%.o $(BUILD)/obj/tests/fuzz/%.o: EXTRA = -Isrc
PEER_PROGRAMS := $(patsubst tests/peers/%.cpp,$(BUILD)/%,$(wildcard tests/peers/*.cpp))
$(PEER_PROGRAMS): $(BUILD)/%: $(BUILD)/obj/tests/peers/%.o $(LIBRARY)
	$(link)

test-peers: $(PEER_PROGRAMS) $(BUILD)/samples/gpt $(BUILD)/samples/llama
	$(PEERS)/mkl/bin/python tests/peers/formats.py $(BUILD)/round
	$(PEERS)/mkl/bin/python tests/peers/recipes.py $(BUILD)/layer
	$(PEERS)/mkl/bin/python tests/peers/muon.py $(BUILD)/muon
	$(PEERS)/mkl/bin/python tests/peers/exchange.py $(BUILD)/copy
	$(PEERS)/mkl/bin/python tests/peers/gpt2.py $(BUILD)/samples/gpt
	$(PEERS)/mkl/bin/python tests/peers/llama.py $(BUILD)/samples/llama

# libFuzzer comes with clang. The file under test is rewritten for every input, so it is best kept in memory.
FUZZ_SECONDS ?= 600
FUZZ_CXX ?= clang++
fuzz:
	$(Q)$(MAKE) BUILD=$(BUILD)/fuzz CUDA=0 CXX=$(FUZZ_CXX) OPENMP=0 ISAS=baseline OPT='-O1 -g1' \
	  SANITIZE=address,undefined,fuzzer-no-link fuzz-npy fuzz-safetensors

$(BUILD)/readers: LIBS += -fsanitize=fuzzer
$(BUILD)/readers: $(BUILD)/obj/tests/fuzz/readers.o $(LIBRARY)
	$(link)

fuzz-%: $(BUILD)/readers
	@mkdir -p $(BUILD)/$*; file=$$(mktemp $(or $(wildcard /dev/shm),/tmp)/mantissa.XXXXXX); trap 'rm -f $$file' EXIT; \
	MANTISSA_READER=$* MANTISSA_FUZZ_FILE=$$file $< -max_total_time=$(FUZZ_SECONDS) -timeout=5 -malloc_limit_mb=64 \
	  -artifact_prefix=$(BUILD)/ $(BUILD)/$* 2>$(BUILD)/$*.log || { tail -n 40 $(BUILD)/$*.log; exit 1; }; \
	echo "$*: nothing found. $$(tail -n 1 $(BUILD)/$*.log)"

# That check would move the kernels' variables from registers to memory, and double their time.
$(SIMD_OBJECTS) $(call objects,$(wildcard src/cuda/*.cu)): FLAGS += $(if $(findstring address,$(SANITIZE)),-fno-sanitize-address-use-after-scope)
