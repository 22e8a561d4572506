# make            the library: build/libmantissa.a and build/mantissa.pc
# make samples    build the samples, and run a short tour of them
# make test       build and run the tests
# make install    the library, its headers, and files for pkg-config and CMake, under DESTDIR and PREFIX
# make bench      the benchmark table
# make lint       formatting, clang-tidy and the structural checks
# docs/building.md has the other targets and the variables. This file builds the library, and mk/ does the rest.

VERSION := 0.2.0
BUILD ?= build
DEPS ?= build/deps
OPT ?= -O2
MAKEFLAGS += --no-builtin-rules --no-print-directory
ifeq ($(MAKELEVEL)$(filter -j%,$(MAKEFLAGS))$(filter clean,$(MAKECMDGOALS)),0)
MAKEFLAGS += -j$(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
endif
.DELETE_ON_ERROR:
.SECONDARY:
.DEFAULT_GOAL := all
.PHONY: all clean

include mk/flags.mk mk/cuda.mk mk/mpi.mk
LINK_STAMP := $(call stamp,link-flags,$(CUDA) $(MPI) $(LIBS))

# ---- The library

SIMD_UNIT := $(call units,$(wildcard src/cpu/simd/*.cpp))
# Kernels take far longer to compile than their headers, so each .cu file is a unit of its own.
CUDA_UNITS = $(wildcard src/cuda/*.cu) $(call units,$(filter-out %/absent.cpp,$(wildcard src/cuda/*.cpp)))
TRANSPORTS := src/dist/alone.cpp src/dist/mpi.cpp
UNITS := $(call units,$(filter-out src/cuda/% src/cpu/simd/% $(TRANSPORTS),$(wildcard src/*/*.cpp src/*/*/*.cpp))) \
  $(if $(filter 0,$(CUDA)),src/cuda/absent.cpp,$(CUDA_UNITS)) src/dist/$(if $(filter 0,$(MPI)),alone,mpi).cpp
SIMD_OBJECTS := $(ISAS:%=$(BUILD)/obj/simd.%.o)
OBJECTS := $(SIMD_OBJECTS) $(call objects,$(UNITS))
LIBRARY := $(BUILD)/libmantissa.a

all: $(LIBRARY) $(BUILD)/mantissa.pc

$(LIBRARY): $(OBJECTS) $(LINK_STAMP)
	$(call say,AR )
	$(Q)rm -f $@ && $(AR) qcs $@ $(OBJECTS)

$(BUILD)/obj/%.o: %.cpp $(STAMP)
	$(call say,CXX)
	$(Q)$(CXX) $(FLAGS) $(EXTRA) -MMD -MP -c $< -o $@

JSON_OBJECTS := $(call objects,src/io src/numerics/report)
$(JSON_OBJECTS): EXTRA = $(JSON_FLAGS)
$(JSON_OBJECTS): | $(DEPS)/json.path

LINALG_OBJECT := $(call objects,src/linalg)
$(LINALG_OBJECT): EXTRA = $(LINALG_FLAGS)
$(LINALG_OBJECT): | $(DEPS)/eigen.path

# The CPU's kernels are compiled once for each instruction set.
$(SIMD_OBJECTS): $(BUILD)/obj/simd.%.o: $(SIMD_UNIT) $(STAMP) | $(DEPS)/eigen.path
	$(call say,CXX)
	$(Q)$(CXX) $(FLAGS) $(call simd_flags,$*) -MMD -MP -c $< -o $@

# A folder that was found once may be gone, as after copying the tree to another machine.
$(shell for file in $(DEPS)/*.path; do [ -d "$$(cat $$file 2>/dev/null)" ] || rm -f $$file; done)
$(DEPS)/%.path:
	$(Q)mkdir -p $(@D) && tools/fetch $* $(DEPS) >$@

# ---- Everything else

include mk/package.mk mk/samples.mk mk/tests.mk mk/bench.mk mk/lint.mk

clean:
	rm -rf $(BUILD)

# Last, because make remembers what a folder held when it first looked.
vpath %.cpp $(BUILD)/units
vpath %.cu $(BUILD)/units

-include $(shell find $(BUILD)/obj $(BUILD)/syntax -name '*.d' 2>/dev/null)
