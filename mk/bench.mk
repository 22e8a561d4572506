# The benchmarks, and the estimates and measurements for a GPU.

.PHONY: bench bench-ops bench-lbfgs peers gpu-estimate gpu-check

PEERS ?= build/peers
BENCH_UNIT := $(call units,$(wildcard bench/*.cpp))
WORKLOADS := bench/gpu/workloads.cpp bench/gpu/ops.cpp
$(BUILD)/bench: $(call objects,$(BENCH_UNIT) bench/gpu/workloads.cpp) $(SUPPORT) $(LIBRARY)
	$(link)

bench: all $(BUILD)/bench
	@CXX='$(CXX)' python3 -B bench/run.py --build $(BUILD) --peers $(PEERS) $(BENCH)

$(BUILD)/ops: $(BUILD)/obj/bench/ops/ops.o $(LIBRARY)
	$(link)

bench-ops: $(BUILD)/ops
	@$(PEERS)/mkl/bin/python -B bench/ops/ops.py $< $(BENCH)

# Steps at sizes that fill a GPU: `measure` times one on a device, and `dry-run` lists its launches on the emulator.
$(BUILD)/measure: $(call objects,bench/gpu/measure.cpp $(WORKLOADS)) $(EMULATOR) $(LIBRARY)
	$(link)

$(BUILD)/obj/bench/gpu/dry_run.o: EXTRA = -Isrc -Itests $(CUDA_FLAGS) $(JSON_FLAGS)
$(BUILD)/obj/bench/gpu/dry_run.o: | $(DEPS)/json.path
$(BUILD)/dry-run: LIBS += -pie
$(BUILD)/dry-run: $(call objects,bench/gpu/dry_run.cpp $(WORKLOADS)) $(EMULATOR) $(LIBRARY)
	$(link)

# The machine code is that for an H100. A build that has it already is used as it is.
HAS_SM90 := $(and $(filter 1,$(CUDA)),$(filter 90,$(CUDA_ARCHS)))
SM90 := $(if $(HAS_SM90),$(BUILD),$(BUILD)/sm90)
SM90_OBJECTS := $(patsubst %.cu,$(SM90)/obj/%.o,$(wildcard src/cuda/*.cu))
gpu-estimate:
	$(Q)$(MAKE) $(EMULATED_BUILD) $(EMULATED)/dry-run
	$(Q)$(MAKE) $(if $(HAS_SM90),,BUILD=$(SM90) CUDA=1 CUDA_ARCHS=90) -s $(SM90_OBJECTS)
	@PATH="$$PATH:$(dir $(NVCC))" python3 -B bench/gpu/estimate.py $(EMULATED)/dry-run $(SM90_OBJECTS:%=--object=%) $(ESTIMATE)

gpu-check:
	@MAKE='$(MAKE)' NVCC='$(NVCC)' $(SECONDARY) tools/gpu-check $(BUILD)/gpu $(PEERS)

$(BUILD)/lbfgs-problems.so: LIBS += -shared
$(BUILD)/lbfgs-problems.so: $(BUILD)/obj/bench/lbfgs/problems.o $(LIBRARY)
	$(link)

bench-lbfgs: $(BUILD)/lbfgs-problems.so
	@$(PEERS)/mkl/bin/python bench/lbfgs/compare.py $<

peers:
	bench/install-peers $(PEERS)
