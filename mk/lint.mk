# The checks that read the sources and run nothing.

.PHONY: lint tidy syntax syntax-files format

CLANG_FORMAT ?= clang-format
CLANG_TIDY ?= clang-tidy
CXX_FILES = $(shell find src tests samples bench -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
ALL_HEADERS := $(patsubst %,$(DEPS)/%.path,eigen doctest json zlib)
PROGRAMS := $(wildcard samples/*.cpp bench/lbfgs/*.cpp bench/ops/*.cpp bench/programs/small.cpp tests/fuzz/*.cpp tests/peers/*.cpp tests/package/*.cpp) \
  bench/gpu/measure.cpp $(WORKLOADS) $(if $(EMULATOR),bench/gpu/dry_run.cpp)
TIDY_STAMPS := $(patsubst %,$(BUILD)/tidy/%.ok,$(sort $(SIMD_UNIT) $(UNITS) $(TEST_UNITS) $(SUPPORT_UNIT) $(BENCH_UNIT) \
  $(PROGRAMS) $(EMULATOR_SOURCES) src/cuda/absent.cpp $(if $(MPI_COMMAND),src/dist/mpi.cpp tests/dist/host/host.cpp $(RANKS_UNITS))))
TIDY_FLAGS = -std=c++20 -iquote . -Isrc -Itests -isystem "$$(cat $(DEPS)/doctest.path)" $(ISAS:%=-DMANTISSA_WITH_%) \
  -DMANTISSA_DEPS='""' -DMANTISSA_TESTS='""' -fopenmp-simd $(JSON_FLAGS) $(ZLIB_FLAGS)
$(BUILD)/tidy/src/linalg%: TIDY_FLAGS += $(LINALG_FLAGS)
$(BUILD)/tidy/src/dist/mpi% $(BUILD)/tidy/tests/dist/%: TIDY_FLAGS += $(MPI_FLAGS) $(CUDA_FLAGS)
$(BUILD)/tidy/samples/embed% $(BUILD)/tidy/tests/package/%: TIDY_FLAGS += -isystem "$$(cat $(DEPS)/eigen.path)"
$(BUILD)/tidy/src/cuda% $(BUILD)/tidy/tests/cuda% $(BUILD)/tidy/bench/gpu/dry_run%: TIDY_FLAGS += $(CUDA_FLAGS)
$(BUILD)/tidy/%.cu.ok: TIDY_FLAGS += $(CUDA_FLAGS) $(EMULATOR_FLAGS)
$(BUILD)/tidy/src/cpu/simd%: TIDY_FLAGS += $(call simd_flags,$(lastword $(ISAS))) -Wno-unknown-warning-option

$(BUILD)/tidy/%.ok: % .clang-tidy $(CXX_FILES) | $(ALL_HEADERS)
	$(call say,TIDY)
	$(Q)$(CLANG_TIDY) --quiet --config-file=.clang-tidy $< -- $(TIDY_FLAGS) 2>$@.log || { cat $@.log; exit 1; }; touch $@

tidy: $(TIDY_STAMPS)

# clang-tidy sees the CUDA sources as the emulator does, which needs the toolkit.
lint: $(SIMD_OBJECTS)
	$(if $(NVCC),,@echo "clang-tidy skips the CUDA sources, because there is no nvcc")
	$(Q)$(MAKE) BUILD=$(BUILD)/lint CUDA=$(if $(NVCC),emulated,0) tidy
	$(Q)$(CLANG_FORMAT) --dry-run --Werror $(CXX_FILES)
	$(Q)python3 tools/check_structure.py $(SIMD_OBJECTS)
	$(Q)python3 tools/check_links.py

# A unit hides a missing include, because an earlier file of its folder may have had it. So each file is also parsed
# alone. Most of that time would go to the standard library's headers, so those are precompiled.
SYNTAX_SOURCES := $(filter-out $(TRANSPORTS) $(EMULATOR_SOURCES) $(if $(filter 0,$(CUDA)),src/cuda/%), \
  $(wildcard src/*/*.cpp src/*/*/*.cpp samples/support/*.cpp bench/*.cpp) $(filter %.cpp,$(TEST_SOURCES)))
STANDARD_HEADERS := algorithm array atomic charconv chrono cmath fstream functional map memory mutex \
  numeric optional random ranges set span sstream string unordered_map variant vector
STANDARD := $(BUILD)/syntax/standard.h
SYNTAX_FLAGS := -std=c++20 -w $(CXXFLAGS)
$(BUILD)/syntax/%.ok: EXTRA = $(TIDY_FLAGS) $(CUDA_FLAGS)
$(BUILD)/syntax/src/linalg/%.ok: EXTRA = $(LINALG_FLAGS)
$(BUILD)/syntax/src/cpu/simd/%.ok: EXTRA = $(call simd_flags,baseline)

$(STANDARD).gch: $(STAMP) mk/lint.mk
	$(call say,PCH)
	$(Q)printf '#include <%s>\n' $(STANDARD_HEADERS) >$(STANDARD) && $(CXX) $(SYNTAX_FLAGS) -x c++-header $(STANDARD) -o $@

$(BUILD)/syntax/%.ok: %.cpp $(STANDARD).gch | $(ALL_HEADERS)
	$(Q)mkdir -p $(@D) && $(CXX) $(SYNTAX_FLAGS) -include $(STANDARD) $(EXTRA) -fsyntax-only -MMD -MP -MT $@ -MF $(@:.ok=.d) $< && touch $@

syntax-files: $(SYNTAX_SOURCES:%.cpp=$(BUILD)/syntax/%.ok)

syntax:
	$(Q)$(MAKE) BUILD=$(BUILD)/lint CUDA=$(if $(NVCC),emulated,0) syntax-files

format:
	$(Q)$(CLANG_FORMAT) -i $(CXX_FILES)
