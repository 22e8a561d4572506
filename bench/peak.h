#pragma once

#include <string>

/// What the machine can do at best with the instructions that Mantissa's product uses for `precision`: the GFLOP/s of a
/// loop that touches no memory, on all its threads. Zero where there is no such loop for the CPU.
double peak_gflops(const std::string& precision);
